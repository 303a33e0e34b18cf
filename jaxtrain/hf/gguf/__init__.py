"""GGUF, the file that llama.cpp runs: a model's settings, vocabulary and tensors in one."""
