"""The record of which model each device should hold, and of which it does hold."""
