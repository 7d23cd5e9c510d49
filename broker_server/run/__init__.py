"""A run: its model, its progress and its durable state."""
