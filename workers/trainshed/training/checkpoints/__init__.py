"""Checkpoints: safetensors files that open on any device count, with any reducer."""
