"""Documents as one self-contained HTML page."""
