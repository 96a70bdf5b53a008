"""Experiments on Gymnasium environments."""
