"""The log, the policies and the question. Nothing here knows of models."""
