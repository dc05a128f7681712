"""Ollama's API. These modules only translate."""
