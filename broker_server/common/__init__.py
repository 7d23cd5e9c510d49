"""Utilities that several server packages use."""
