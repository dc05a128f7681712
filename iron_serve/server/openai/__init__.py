"""The OpenAI API. These modules only translate."""
