"""Execution of the server's tasks on the device's data."""
