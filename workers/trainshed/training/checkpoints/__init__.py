"""Checkpoints: two safetensors files, the same for every device count and reducer."""
