"""Turn the bytes of a file into a table of named columns."""
