"""The parts of the MQTT client. Its timeouts and retries are decided by code that does no I/O."""
