"""The parts of secure aggregation and differential privacy that the server and the devices share."""
