"""The job, the model and the compiled plan of `fedge demo`."""
