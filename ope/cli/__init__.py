"""The `ope` and `ope-run` commands."""
