"""A GGUF model's vision tower, which is in a second file: its mmproj."""
