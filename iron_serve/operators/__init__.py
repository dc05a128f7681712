"""What a device does for the model graph."""
