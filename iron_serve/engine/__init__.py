"""The scheduler, the KV cache, sampling and the model graph."""
