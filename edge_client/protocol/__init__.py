"""The device's state machine, with its message channel, downloads and durable state."""
