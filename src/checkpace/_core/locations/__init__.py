"""Places that hold files: a folder, or a prefix in a bucket."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from checkpace._core.errors import InputError, needing, quote
from checkpace._core.locations.base import Location
from checkpace._core.locations.folder import Folder


def location_text(where: str | os.PathLike[str]) -> str:
    text = os.fspath(where) if isinstance(where, str | os.PathLike) else ""
    if not text.strip():
        raise InputError(f"{where!r} is not a location. Give a folder, s3://... or gs://...")
    return text


def open_location(
    where: str | os.PathLike[str], options: Mapping[str, Any] | None = None, retry_s: float = 60
) -> Location:
    """Nothing is contacted or created yet. `options` go to the object store's client."""
    text = location_text(where)
    url = re.fullmatch(r"(?s)\s*([A-Za-z][A-Za-z0-9+]*):(/+)(.*)", text)
    if not url:
        if options:
            raise InputError(f"storage_options are for s3:// and gs://, and {text} is a folder.")
        return Folder(Path(text), retry_s)
    scheme, (bucket, _, prefix) = url[1].lower(), url[3].strip().partition("/")
    if scheme not in ("s3", "gs") or not bucket or url[2] != "//":
        # Taken for a folder, it would put the checkpoints on a disk that is about to vanish.
        raise InputError(
            f"{quote(text, 200)} is not a location. Give a folder, or s3://BUCKET/PREFIX or "
            "gs://BUCKET/PREFIX as a string: pathlib.Path drops the second slash."
        )
    prefix = "/".join(filter(None, prefix.split("/")))
    with needing("cloud"):
        if scheme == "s3":
            from checkpace._core.locations.s3 import S3

            return S3(bucket, prefix, options or {}, retry_s)
        from checkpace._core.locations.gcs import GCS

        return GCS(bucket, prefix, options or {}, retry_s)
