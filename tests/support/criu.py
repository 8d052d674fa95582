import shutil
from pathlib import Path


def program():
    """What .ci/criu unpacked comes first, as a distribution's may be too old for its kernel."""
    return shutil.which("criu", path=Path(__file__).parents[2] / ".venv/criu") or shutil.which(
        "criu"
    )
