"""The schema of every document that checkpace writes."""
