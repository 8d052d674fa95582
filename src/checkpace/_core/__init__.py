"""Units, errors, documents and closed forms: light enough to import in a training loop."""
