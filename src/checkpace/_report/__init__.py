"""Views of the documents. They return text and never print."""
