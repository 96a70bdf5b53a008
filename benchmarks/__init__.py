"""Accuracy, coverage and speed. docs/benchmarks.md has the commands."""
