"""The server's home directory, and its registry of invites and devices."""
