"""A prefix in a Google Cloud Storage bucket, through gcsfs."""

import asyncio
import errno
import os
import re
from collections.abc import Collection, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any

from gcsfs.checkers import get_consistency_checker
from gcsfs.core import GCSFileSystem, initiate_upload, upload_chunk
from gcsfs.retry import ChecksumError, HttpError, is_retriable
from google.auth.exceptions import GoogleAuthError

from checkpace._core.errors import InputError
from checkpace._core.locations.base import Entries, Location, UploadLost, described, retried
from checkpace._core.threads import in_parallel

_PART_BYTES = 16 * 2**20
_CANCEL_WITHIN_S = 10
_CONTENT_TYPE = "application/octet-stream"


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

    def write(self, name: str, data: memoryview) -> None:
        if len(data) < _PART_BYTES:
            self._retry(name, lambda: self._client.pipe_file(self._path(name), data))
        else:
            self._restart_if_lost(name, lambda: self._upload_in_parts(name, data))

    def _upload_in_parts(self, name: str, data: memoryview) -> None:
        # pipe_file would drop the whole upload after one timeout, or half a minute of errors.
        bucket, _, key = self._path(name).partition("/")
        upload = self._retry(name, lambda: self._wait(initiate_upload(self._client, bucket, key)))
        try:
            for start in range(0, len(data), _PART_BYTES):
                stored = self._retry(name, partial(self._send_part, upload, data, start))
            if not stored or int(stored["size"]) != len(data):
                raise UploadLost("The server kept only part of the file")
            checker = get_consistency_checker(self._client.consistency)
            checker.update(data)  # type: ignore[arg-type]
            try:
                checker.validate_json_response(stored)
            except ChecksumError:
                raise UploadLost("The server's checksum is not that of the file") from None
        except UploadLost:
            raise
        except BaseException:
            # The first error is the one to report. Google drops a stray upload after a week.
            with suppress(Exception):
                self._client.call("DELETE", upload, timeout=_CANCEL_WITHIN_S)
            raise

    def _send_part(self, upload: str, data: memoryview, start: int) -> Any:
        """Return the object's description if this part was its last."""
        part = data[start : start + _PART_BYTES]
        try:
            return self._wait(
                upload_chunk(self._client, upload, part, start, len(data), _CONTENT_TYPE)
            )
        except (FileNotFoundError, HttpError) as error:
            if isinstance(error, FileNotFoundError) or error.code == HTTPStatus.GONE:
                raise UploadLost("The server has forgotten the upload") from error
            raise

    def _wait(self, request: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(request, self._client.loop).result()

    @retried
    def duplicate(self, source: str, name: str) -> None:
        self._client.cp_file(self._path(source), self._path(name))

    @retried
    def version(self, name: str) -> str | None:
        info = self._client.info(self._path(name))
        return f"{info.get('generation')} {info.get('crc32c')}"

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
        if isinstance(error, OSError):
            # Limits come as a 403 too. gcsfs keeps no code, only the path and then the message.
            message = str(error).partition("\n")[2]
            if re.search(r"(?i)rate.?limit", message):
                return errno.EIO
            if re.search(r"(?i)quota.*exceed|exceed.*quota", message):
                return errno.EDQUOT
        refused = isinstance(error, HttpError | GoogleAuthError | OSError | ValueError)
        return errno.EACCES if refused else None
