"""Decrypts, validates and journals updates, and responds to every request from a device."""
