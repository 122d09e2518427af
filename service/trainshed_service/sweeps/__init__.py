"""Sweeps: `policy` decides how many trials run, `search` which ones, and `reconciler` acts."""
