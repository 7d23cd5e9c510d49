"""Compiler passes for the frozen part of a model: int8 weights, and the split into a prefix and a head."""
