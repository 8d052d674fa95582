"""From what the trials showed to the checks of a receipt."""
