"""The web dashboard, its Prometheus endpoint, and the HTML of `fedge report`.

This code runs outside the server process. It reads the run's files, and the snapshot that
`monitoring.snapshot_writer` writes.
"""
