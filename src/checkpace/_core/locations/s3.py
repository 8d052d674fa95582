"""A prefix in an S3 bucket, through obstore. Large files go up through `s3_upload`."""

import errno
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

from obstore import exceptions
from obstore.store import S3Store

from checkpace._core.errors import InputError
from checkpace._core.locations import s3_errors
from checkpace._core.locations.base import Entries, Location, UploadLost, retried
from checkpace._core.locations.s3_upload import Connection, Unsupported, Upload
from checkpace._core.threads import in_parallel

_PART_BYTES = 8 * 2**20
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 3


class S3(Location):
    write_threads = 3

    def __init__(
        self, bucket: str, prefix: str, options: Mapping[str, Any], retry_s: float
    ) -> None:
        super().__init__(f"s3://{bucket}/{prefix}".rstrip("/"), retry_s)
        self._bucket, self._prefix, self._options = bucket, prefix, options
        try:
            self._client = self._new_client(prefix, max_retries=3, retry_s=retry_s)
        except (exceptions.BaseError, ValueError, TypeError) as error:
            first = str(error).partition("\n")[0]
            raise InputError(f"{self.url}: {first} Check it, and storage_options.") from None

    def _new_client(self, prefix: str, max_retries: int, retry_s: float) -> S3Store:
        retries = {"max_retries": max_retries, "retry_timeout": timedelta(seconds=retry_s)}
        settings: dict[str, Any] = {
            "retry_config": retries,
            **self._options,
            # Plain HTTP is used only for an endpoint that the user wrote with http://.
            "client_options": {"allow_http": True, **self._options.get("client_options", {})},
        }
        return S3Store(self._bucket, prefix=prefix or None, **settings)

    @retried
    def entries(self, folder: str = "") -> Entries:
        found = self._client.list_with_delimiter(folder or None)
        return Entries(
            {file["path"].rpartition("/")[2]: file["size"] for file in found["objects"]},
            [prefix.rpartition("/")[2] for prefix in found["common_prefixes"]],
        )

    @retried
    def size(self, name: str) -> int:
        return self._client.head(name)["size"]

    @retried
    def get(self, name: str) -> bytes:
        return bytes(self._client.get(name).bytes())

    @retried
    def read(self, name: str, start: int, into: memoryview, *, cached: bool) -> int:
        data = memoryview(self._client.get_range(name, start=start, length=len(into)))
        into[: len(data)] = data
        return len(data)

    @retried
    def put(self, name: str, data: bytes) -> None:
        self._client.put(name, data)

    def write(self, name: str, data: memoryview) -> None:
        part = max(_PART_BYTES, len(data) // _MOST_PARTS + 1)
        if len(data) <= part:
            self._retry(name, lambda: self._client.put(name, data, use_multipart=False))
            return
        with suppress(Unsupported):
            self._restart_if_lost(name, lambda: self._upload_in_parts(name, data, part))
            return
        # obstore repeats a part after a 5xx or a lost connection, though not after any 400.
        client = self._patient_client if self.retry_s else self._client
        self._retry(
            name, lambda: client.put(name, data, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)
        )

    @cached_property
    def _connection(self) -> Connection:
        # Older releases of obstore leave a client's prefix out of the addresses that they give.
        bucket = self._new_client("", max_retries=3, retry_s=self.retry_s)
        return Connection(bucket, self.write_threads * _PARTS_AT_ONCE)

    @cached_property
    def _patient_client(self) -> S3Store:
        # obstore does not sign a repeated request anew, and advises five minutes at most.
        return self._new_client(self._prefix, max_retries=1000, retry_s=min(self.retry_s, 300))

    def _upload_in_parts(self, name: str, data: memoryview, part: int) -> None:
        key = f"{self._prefix}/{name}".lstrip("/")
        upload = self._retry(name, lambda: Upload(self._connection, key))
        given_up = threading.Event()

        def send(start: int) -> str:
            # A thread may take its next part before the pool hears of the failure.
            if given_up.is_set():
                return ""
            number, piece = start // part + 1, data[start : start + part]
            try:
                return self._retry(name, lambda: upload.send_part(number, piece))
            except BaseException:
                given_up.set()
                raise

        try:
            etags = in_parallel(send, range(0, len(data), part), _PARTS_AT_ONCE)
            self._retry(name, lambda: upload.complete(etags))
        except BaseException:
            # Parts that are left behind are billed, and no listing shows them.
            with suppress(OSError, UploadLost):
                upload.abort()
            raise

    @retried
    def duplicate(self, source: str, name: str) -> None:
        self._client.copy(source, name)

    @retried
    def version(self, name: str) -> str | None:
        return self._client.head(name)["e_tag"]

    @retried
    def delete(self, names: Collection[str]) -> None:
        if names:
            self._client.delete(list(names))

    def _code(self, error: Exception) -> int | None:
        if not isinstance(error, exceptions.BaseError | OSError):
            return None
        if code := s3_errors.errno_of(str(error)):
            return code
        if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
            return errno.EACCES
        missing = isinstance(error, FileNotFoundError | exceptions.NotFoundError)
        return errno.ENOENT if missing else errno.EIO
