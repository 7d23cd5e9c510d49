"""A stage: one request to devices, and the journal of their responses."""
