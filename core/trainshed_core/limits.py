"""Limits on what a job logs. Configs are checked against them too, so this imports nothing."""

MAX_SERIES = 10_000
"""The most series that one job may log."""
MAX_SERIES_NAME = 200
"""The most characters in a series' name."""
MAX_IMAGE_SIDE = 2048
"""The most pixels along a side of a logged image."""
MAX_TEXT = 100_000
MAX_CAPTION = 1000
"""The most characters in a logged text, and in an image's caption."""
