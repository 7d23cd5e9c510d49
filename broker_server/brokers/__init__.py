"""The MQTT brokers that `fedge serve` starts and supervises."""
