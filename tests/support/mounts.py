"""Mounts of one folder that cache as NFS clients do, through bindfs."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.services import require

CACHE_S = 600
"""Longer than any test, so that none can pass by waiting."""


def require_bindfs():
    require(shutil.which("bindfs"), "bindfs is not installed")
    require(os.geteuid() == 0 and Path("/dev/fuse").exists(), "FUSE mounts need root and /dev/fuse")


@contextmanager
def caching_mount(server, mount, *options):
    """Show the folder `server` at `mount`, which remembers names, missing names and sizes."""
    require_bindfs()
    mount.mkdir(exist_ok=True)
    caches = [f"{kind}_timeout={CACHE_S}" for kind in ("attr", "entry", "negative")]
    daemon = subprocess.Popen(["bindfs", "-f", "-o", ",".join([*caches, *options]), server, mount])
    try:
        deadline = time.monotonic() + 30
        while not mount.is_mount():
            assert daemon.poll() is None, "bindfs has ended"
            assert time.monotonic() < deadline, "bindfs did not mount"
            time.sleep(0.01)
        yield mount
    finally:
        subprocess.run(["umount", "--lazy", mount], capture_output=True)
        daemon.kill()
        daemon.wait()
