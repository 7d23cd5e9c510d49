"""Collectors and aggregation on the workers of a Dask cluster. docs/scale.md describes it."""
