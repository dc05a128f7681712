"""Gemma 4 on the NPU: prompts through the model graph, and each new token through the fused DecodeLayer."""
