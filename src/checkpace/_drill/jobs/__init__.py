"""Start a command and interrupt it, here or through a scheduler."""
