"""Aggregation of a round's updates: plain, robust, noised or masked."""
