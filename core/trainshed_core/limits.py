"""Limits on what a job logs. Configs are checked against them too, so this imports nothing."""

MAX_SERIES = 10_000
"""The most series that one job may log."""
MAX_SERIES_NAME = 200
"""The most characters in a series' name."""
