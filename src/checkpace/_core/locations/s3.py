"""A prefix in an S3 bucket, through obstore."""

import errno
from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import Any

from obstore import exceptions
from obstore.store import S3Store

from checkpace._core.errors import InputError
from checkpace._core.locations import s3_errors
from checkpace._core.locations.base import Entries, Location, retried

_PART_BYTES = 8 * 2**20
_MOST_PARTS = 10_000


class S3(Location):
    write_threads = 3

    def __init__(
        self, bucket: str, prefix: str, options: Mapping[str, Any], retry_s: float
    ) -> None:
        super().__init__(f"s3://{bucket}/{prefix}".rstrip("/"), retry_s)
        settings: dict[str, Any] = {
            # These repeat one part of an upload, where ours repeat the whole file.
            "retry_config": {"max_retries": 3, "retry_timeout": timedelta(seconds=retry_s)},
            **options,
            # Plain HTTP is used only for an endpoint that the user wrote with http://.
            "client_options": {"allow_http": True, **options.get("client_options", {})},
        }
        try:
            self._client = S3Store(bucket, prefix=prefix or None, **settings)
        except (exceptions.BaseError, ValueError, TypeError) as error:
            first = str(error).partition("\n")[0]
            raise InputError(f"{self.url}: {first} Check it, and storage_options.") from None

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

    @retried
    def write(self, name: str, data: memoryview) -> None:
        part = max(_PART_BYTES, len(data) // _MOST_PARTS + 1)
        self._client.put(name, data, chunk_size=part, max_concurrency=3)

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
