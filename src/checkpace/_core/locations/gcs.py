"""A prefix in a Google Cloud Storage bucket, through gcsfs."""

import errno
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError, is_retriable
from google.auth.exceptions import GoogleAuthError

from checkpace._core.errors import InputError
from checkpace._core.locations.base import Entries, Location, described, retried
from checkpace._core.parallel import in_parallel

_PART_BYTES = 16 * 2**20


class GCS(Location):
    write_threads = 8

    def __init__(
        self, bucket: str, prefix: str, options: Mapping[str, Any], retry_s: float
    ) -> None:
        self._root = f"{bucket}/{prefix}".rstrip("/")
        super().__init__(f"gs://{self._root}", retry_s)
        # A cached listing would hide a newer writer.
        settings = {"requests_timeout": 60, **options, "use_listings_cache": False}
        if os.environ.get("STORAGE_EMULATOR_HOST"):
            # As in Google's own clients: an emulator is sent no credentials.
            settings.setdefault("token", "anon")
        try:
            self._client = GCSFileSystem(skip_instance_cache=True, **settings)
        except (GoogleAuthError, ValueError, OSError) as error:
            raise InputError(f"{self.url}: {described(error)}. Check the credentials.") from None

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    @retried
    def entries(self, folder: str = "") -> Entries:
        found, path = Entries({}, []), self._path(folder)
        try:
            listed = self._client.ls(path, detail=True)
        except FileNotFoundError:
            # gcsfs says that of an empty prefix too. This raises only for a missing bucket.
            bucket, _, prefix = path.partition("/")
            self._client.call("GET", "b/{}/o", bucket, prefix=prefix, maxResults=1)
            listed = []
        for entry in listed:
            parent, _, name = entry["name"].rstrip("/").rpartition("/")
            if parent == path and entry["type"] == "directory":
                found.folders.append(name)
            elif parent == path:
                found.files[name] = int(entry["size"])
        return found

    @retried
    def size(self, name: str) -> int:
        return int(self._client.info(self._path(name))["size"])

    @retried
    def get(self, name: str) -> bytes:
        return bytes(self._client.cat_file(self._path(name)))

    @retried
    def read(self, name: str, start: int, into: memoryview, *, cached: bool) -> int:
        data = self._client.cat_file(self._path(name), start=start, end=start + len(into))
        into[: len(data)] = data
        return len(data)

    @retried
    def put(self, name: str, data: bytes) -> None:
        self._client.pipe_file(self._path(name), data)

    @retried
    def write(self, name: str, data: memoryview) -> None:
        self._client.pipe_file(self._path(name), data, chunksize=_PART_BYTES)

    @retried
    def delete(self, names: Collection[str]) -> None:
        def delete_one(name: str) -> None:
            with suppress(FileNotFoundError):
                self._client.rm_file(self._path(name))

        in_parallel(delete_one, names, self.write_threads)

    def _code(self, error: Exception) -> int | None:
        if isinstance(error, FileNotFoundError):
            return errno.ENOENT
        if is_retriable(error) or isinstance(error, TimeoutError | ConnectionError):
            return errno.EIO
        refused = isinstance(error, HttpError | GoogleAuthError | OSError | ValueError)
        return errno.EACCES if refused else None
