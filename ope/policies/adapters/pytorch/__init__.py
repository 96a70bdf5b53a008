"""Plain PyTorch modules, and functions that return a PyTorch distribution, as policies."""
