import os

import pytest


def require(available, reason):
    """Skip where something is absent, unless this is the run that must test everything."""
    if not available:
        (pytest.fail if os.environ.get("CHECKPACE_REQUIRE_SERVICES") else pytest.skip)(reason)
