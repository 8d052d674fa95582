"""Paced, durable saves in each framework's own format: `transformers`, `lightning` and `orbax`."""
