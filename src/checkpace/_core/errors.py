"""The errors that a caller can act on."""


class InputError(ValueError):
    """Bad usage or input. The message names the place and the remedy."""


def quote(value: object, most: int = 60) -> str:
    """A user's value for a message: short, and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= most else text[: most - 3] + "...")
