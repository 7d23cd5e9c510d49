"""Scheduling of stages: which devices to select, and when to finalize."""
