"""The simulator, which runs the real server and device state machines on a virtual clock, without a broker.

docs/simulation.md describes its use.
"""
