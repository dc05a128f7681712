"""The terminal chat. Only `iron-serve chat` imports it, once it runs."""
