"""Anthropic's Messages API. These modules only translate."""
