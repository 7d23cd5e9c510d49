"""Limits on the memory and the network traffic that a device uses."""
