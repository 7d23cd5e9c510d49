"""The error that the commands print without a traceback."""


class FedgeError(ValueError):
    """An error that the user can correct. The message names the cause and the fix."""
