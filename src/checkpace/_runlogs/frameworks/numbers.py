"""Match the numbers in a log line. These are fragments for the frameworks' patterns."""

NUMBER = r"[-+]?(?:[0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?|nan|NaN|NAN|inf)"
"""Matches any float, including the loss of a run that has diverged."""
COUNT = "[0-9]{1,18}"
"""Matches a whole number that fits in 64 bits."""
