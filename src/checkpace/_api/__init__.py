"""A function for each command, which joins the layers below."""
