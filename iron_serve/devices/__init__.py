"""Choosing the device that runs a model, and checking that it runs it right."""
