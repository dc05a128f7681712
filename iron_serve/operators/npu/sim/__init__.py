"""npu-sim: the NPU's operators computed on the CPU, from the raw bytes of their buffers alone."""
