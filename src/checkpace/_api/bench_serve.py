import os
import re
import shlex
from collections.abc import Iterable, Sequence
from urllib.parse import urljoin

from checkpace._api.arguments import Names, Pairs, Path, choice, items, pairs, paths, storages
from checkpace._bench.runs import MOST_RUNS
from checkpace._bench.serving import phases
from checkpace._bench.serving.client import check_url
from checkpace._bench.serving.measure import measure
from checkpace._core import patterns, units
from checkpace._core.documents.measured import Disclosure
from checkpace._core.documents.serve import BenchServe, ServeInputs
from checkpace._core.errors import InputError, quote
from checkpace._core.vocabulary import Progress


def bench_serve(
    command: str | Sequence[Path],
    *,
    ready: str,
    request: Path | None = None,
    request_url: str | None = None,
    storage: Path | Iterable[Path] = ".",
    runs: int = 10,
    requests: int = 10,
    concurrency: int = 1,
    criu: Path | None = None,
    system: Path | Iterable[Path] = (),
    phase: Pairs = (),
    ignore: Names = (),
    evict: Path | Iterable[Path] = (),
    disclose: Pairs = (),
    timeout: units.Duration = "1h",
    on_progress: Progress | None = None,
) -> BenchServe:
    """Time a server's cold start against its restore from each system's snapshot.

    The options are the flags of `checkpace bench-serve`. A system that fails has an `error` in
    its result. On Ctrl-C, the KeyboardInterrupt's `document` holds the results so far. Raises
    `InputError` for bad input, and for a server that does not answer after its first launch.
    """
    check_url(ready, "--ready")
    try:
        words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
        url = urljoin(ready, request_url or "")
    except ValueError as error:
        raise InputError(
            f"The command or --request-url cannot be read ({error}). Mend it."
        ) from None
    if not words:
        raise InputError("The server's command is missing. Give it last, after --")
    inputs = ServeInputs(
        command=tuple(words),
        ready=ready,
        request=None if request is None else os.fspath(request),
        request_url=check_url(url, "--request-url"),
        storages=storages(storage),
        runs=units.count(runs, "--runs", most=MOST_RUNS),
        requests=units.count(requests, "--requests", most=100_000),
        concurrency=units.count(concurrency, "--concurrency", most=1000),
        criu=os.fspath(criu) if criu else None if paths(system) else "criu",
        systems=tuple(paths(system)),
        phases=_phases(phase),
        ignore=tuple(items(ignore)),
        evict=tuple(paths(evict)),
        disclose=_disclosed(disclose),
        timeout_s=units.duration(timeout, "--timeout"),
    )
    _check(inputs)
    return measure(inputs, on_progress)


def _phases(given: Pairs) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, pattern in pairs(given, "--phase", "NAME=REGEX"):
        if name in (*found, phases.LAST) or not pattern:
            raise InputError(f"--phase {quote(name)} needs a name and a pattern of its own.")
        found[name] = patterns.compiled(pattern, "--phase").pattern
    return found


def _disclosed(given: Pairs) -> dict[str, str]:
    found: dict[str, str] = {}
    for item, text in pairs(given, "--disclose", "ITEM=TEXT"):
        name = choice(re.sub("[- ]", "_", item), "--disclose", list(Disclosure.model_fields))
        if not text.strip(". "):
            raise InputError(f"--disclose {item} has no text. Add it, or leave the item out.")
        found[name] = f"{found[name]}; {text}" if name in found else text
    return found


def _check(inputs: ServeInputs) -> None:
    for each in inputs.storages:
        if "://" in each:
            raise InputError(f"--storage {each} is not a folder. A snapshot needs one: mount it.")
    for each in inputs.evict:
        if not os.access(each, os.R_OK):
            raise InputError(f"--evict {each} cannot be read. Give a file or a folder that exists.")
    if inputs.concurrency > inputs.requests:
        raise InputError("--concurrency is more than --requests. Raise --requests.")
