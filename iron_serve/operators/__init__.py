"""What a device does for the model graph."""

DEVICES = ("auto", "cpu", "npu", "hybrid", "npu-sim")
