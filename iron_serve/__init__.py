"""An OpenAI-compatible server for Gemma 4 on AMD Ryzen AI."""
