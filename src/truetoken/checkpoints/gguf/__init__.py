"""GGUF, llama.cpp's format, presented as the transformers checkpoint that it was made from."""
