"""A device's privacy policy, and the accounting of its privacy budget."""
