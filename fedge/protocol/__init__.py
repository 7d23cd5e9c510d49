"""The messages between devices and the server. docs/protocol.md describes the protocol."""
