"""Collection of the status of a run and its devices, for the terminal and the dashboard."""
