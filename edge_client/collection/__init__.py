"""Collects a device's examples from the JSON readings on a local MQTT topic."""
