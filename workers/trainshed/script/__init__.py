"""Runs a job's own training script, as torchrun would.

A rank's process becomes the script's supervisor (`runner`) and forks the script (`program`). What
the script calls (`calls`) goes through its `Session` to the supervisor, which alone talks to the
service. Importing this package or `calls` loads no torch.
"""
