"""Submitting jobs to a home, and opening and closing their runs in the server."""
