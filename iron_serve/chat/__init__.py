"""From one protocol-neutral conversation to tokens, and from tokens back to events."""
