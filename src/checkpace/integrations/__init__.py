"""Paced, durable saves in each framework's own format: `transformers`, `lightning` and `orbax`."""

# Each module needs its own extra, so none is imported with the package.
__all__: list[str] = []
