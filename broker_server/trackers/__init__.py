"""Streams the metrics of runs to TensorBoard and MLflow.

Each tracker has its own process, which reads the runs' files, so that no tracker can delay or fail a run.
"""
