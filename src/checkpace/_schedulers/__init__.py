"""A reader for each log format, all giving one table of attempts."""
