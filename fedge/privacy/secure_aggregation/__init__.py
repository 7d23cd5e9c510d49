"""Secure aggregation: a protocol that reveals the sum of masked inputs, and no single input."""
