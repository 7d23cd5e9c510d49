"""The local training loop and its optimizers."""
