"""The claim files that come with checkpace are the TOML files in this folder."""

from pathlib import Path


def shipped() -> dict[str, Path]:
    """Return each built-in claim file by the name that a user types."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
