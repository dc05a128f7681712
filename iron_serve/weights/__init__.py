"""Finding and reading checkpoints, quantising them, and packing them for a device."""
