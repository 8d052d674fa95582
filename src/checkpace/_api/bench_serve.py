"""The function behind `checkpace bench-serve`."""

import os
from collections.abc import Sequence
from typing import Unpack
from urllib.parse import urljoin

from checkpace._api.keywords import BenchServeKeywords
from checkpace._api.options import distinct_storages, read_command, takes_options
from checkpace._bench.serving.client import check_url
from checkpace._bench.serving.measure import measure
from checkpace._core.documents.serve import BenchServe, ServeInputs
from checkpace._core.errors import InputError
from checkpace._core.options import read_options
from checkpace._core.values import Path
from checkpace._core.vocabulary import Progress


@takes_options(ServeInputs)
def bench_serve(
    command: str | Sequence[Path],
    *,
    on_progress: Progress | None = None,
    **options: Unpack[BenchServeKeywords],
) -> BenchServe:
    """Time a server's cold start against its restore from each system's snapshot.

    The options are the flags of `checkpace bench-serve`. A system that fails has an `error` in
    its result. On Ctrl-C, the KeyboardInterrupt's `document` holds the results so far. Raises
    `InputError` for bad input, and for a server that does not answer after its first launch.
    """
    given = read_options(ServeInputs, options)
    check_url(given["ready"], "--ready")
    given["request_url"] = _request_url(given["ready"], given.get("request_url", ""))
    if "storages" in given:
        given["storages"] = distinct_storages(given["storages"])
    if not given.get("criu"):
        given["criu"] = None if given.get("systems") else "criu"
    inputs = ServeInputs(command=read_command(command, "The server's command"), **given)
    _check(inputs)
    return measure(inputs, on_progress)


def _request_url(ready_url: str, given: str) -> str:
    """Complete `--request-url`, which may be only a path on the server of `--ready`."""
    try:
        url = urljoin(ready_url, given)
    except ValueError as error:
        raise InputError(f"--request-url cannot be read ({error}). Mend it.") from None
    return check_url(url, "--request-url")


def _check(inputs: ServeInputs) -> None:
    for storage in inputs.storages:
        if "://" in storage:
            raise InputError(
                f"--storage {storage} is not a folder. A snapshot needs one: mount it."
            )
    for path in inputs.evict:
        if not os.access(path, os.R_OK):
            raise InputError(f"--evict {path} cannot be read. Give a file or a folder that exists.")
    if inputs.concurrency > inputs.requests:
        raise InputError("--concurrency is more than --requests. Raise --requests.")
