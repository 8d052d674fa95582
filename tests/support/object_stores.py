"""A real S3 server (SeaweedFS) and the GCS emulator, on loopback and with dummy credentials."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

BUCKET = "checkpace"
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
_INSTALLED = Path(__file__).parents[2] / ".venv/seaweedfs/bin"


def weed():
    return shutil.which("weed") or shutil.which("weed", path=_INSTALLED)


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for listener in sockets:
            listener.bind(("127.0.0.1", 0))
        return [listener.getsockname()[1] for listener in sockets]


class Seaweed:
    def __init__(self, folder):
        self.folder = folder
        names = [f"{part}.port" for part in ("master", "volume", "filer", "s3")]
        names += [f"{name}.grpc" for name in names]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = self._ports["s3.port"]
        self.env = NO_METADATA | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_REGION": "us-east-1",
        }
        self.process = None

    def client(self, prefix=None):
        return S3Store(
            BUCKET,
            prefix=prefix,
            endpoint=self.env["AWS_ENDPOINT_URL"],
            access_key_id="dummy",
            secret_access_key="dummy",
            client_options={"allow_http": True, "timeout": "20s"},
            retry_config={"max_retries": 0},
        )

    def start(self):
        keys = [{"accessKey": "dummy", "secretKey": "dummy"}]
        identity = {"name": "tests", "credentials": keys, "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = self._ports | {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 2048,
            "volume.max": 30,
            "s3": "true",
            "s3.port.iceberg": 0,
            "s3.config": self.folder / "s3.json",
        }
        command = [weed(), "server", *(f"-{name}={value}" for name, value in flags.items())]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder)
        # An administrator's first upload makes the bucket.
        _until_ready(self.process, lambda: self.client().put("ready", bytes(2**20)))

    def kill(self):
        # SIGTERM takes half a minute.
        self.process.kill()
        self.process.wait()


@contextmanager
def seaweed(folder):
    server = Seaweed(folder)
    try:
        server.start()
        yield server
    finally:
        if server.process:
            server.kill()
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def gcs_emulator():
    """Yields the environment that points a client at it."""
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "-H", "127.0.0.1"]
    command += ["--port", str(port), "--in-memory", "--default-bucket", BUCKET, "-q"]
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL, env=os.environ | NO_METADATA)
    try:
        _until_ready(process, lambda: socket.create_connection(("127.0.0.1", port)).close())
        yield NO_METADATA | {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}"}
    finally:
        process.kill()
        process.wait()


def _until_ready(process, attempt):
    deadline = time.monotonic() + 120
    while True:
        try:
            return attempt()
        except (OSError, BaseError):
            if process.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(0.2)
