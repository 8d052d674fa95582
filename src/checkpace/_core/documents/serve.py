"""The document of `checkpace bench-serve`."""

import re
from typing import Annotated, Literal

from pydantic import Field

from checkpace._core import patterns, values
from checkpace._core.documents.base import Record
from checkpace._core.documents.measured import Disclosure, Measurement, Overhead, Ratio, Samples
from checkpace._core.documents.shared_options import RUNS, TIMEOUT
from checkpace._core.errors import InputError, quote
from checkpace._core.options import Group, Option
from checkpace._core.values import Pairs
from checkpace._core.vocabulary import HOUR

COLD_START = "a cold start"
"""A comparison has this as its `against` when it is with the baseline."""
LAST_PHASE = "first answer"
"""The name of the phase from the last matching line until the server answers."""


def _read_phases(given: Pairs, flag: str) -> dict[str, str]:
    phases: dict[str, str] = {}
    for name, pattern in values.read_pairs(given, flag, "NAME=REGEX"):
        if name in phases or name == LAST_PHASE or not pattern:
            raise InputError(f"{flag} {quote(name)} needs a name and a pattern of its own.")
        phases[name] = patterns.compiled(pattern, flag).pattern
    return phases


def _read_disclosed(given: Pairs, flag: str) -> dict[str, str]:
    texts: dict[str, str] = {}
    for item, text in values.read_pairs(given, flag, "ITEM=TEXT"):
        name = values.read_choice(re.sub("[- ]", "_", item), flag, list(Disclosure.model_fields))
        if not text.strip(". "):
            raise InputError(f"{flag} {item} has no text. Add it, or leave the item out.")
        texts[name] = f"{texts[name]}; {text}" if name in texts else text
    return texts


class ServeInputs(Record):
    """Holds the command's options, with their defaults filled in."""

    command: tuple[str, ...]
    ready: Annotated[
        str,
        Option(
            "--ready",
            values.text("URL"),
            Group.SERVER,
            "Answers 200 once the server is ready.",
            required=True,
        ),
    ]
    request: Annotated[
        str | None,
        Option(
            "--request",
            values.INPUT_FILE,
            Group.SERVER,
            "The body of a request to POST. Default: a GET.",
        ),
    ] = None
    request_url: Annotated[
        str,
        Option(
            "--request-url",
            values.text("URL"),
            Group.SERVER,
            "Where it goes, like /v1/completions. Default: --ready.",
        ),
    ]
    storages: Annotated[
        tuple[str, ...],
        Option("--storage", values.PATHS.named("FOLDER"), Group.SNAPSHOTS, "Where they go."),
    ] = (".",)
    criu: Annotated[
        str | None,
        Option(
            "--criu",
            values.PATH.named("PATH"),
            Group.SNAPSHOTS,
            "CRIU's program. Default: criu, unless there is a --system.",
        ),
    ] = None
    systems: Annotated[
        tuple[str, ...],
        Option(
            "--system", values.INPUT_FILES, Group.SNAPSHOTS, "Another system's commands, in TOML."
        ),
    ] = ()
    runs: Annotated[int, RUNS] = 10
    timeout_s: Annotated[float, TIMEOUT] = HOUR
    requests: Annotated[
        int,
        Option(
            "--requests",
            values.count(most=100_000),
            Group.RUNS,
            "Requests for each latency and throughput.",
        ),
    ] = 10
    concurrency: Annotated[
        int,
        Option("--concurrency", values.count(most=1000), Group.RUNS, "How many are sent at once."),
    ] = 1
    phases: Annotated[
        dict[str, str],
        Option(
            "--phase",
            values.mapping("NAME=REGEX", _read_phases),
            Group.SERVER,
            "A phase of the cold start, which ends at this line.",
        ),
    ] = Field(default_factory=dict)
    ignore: Annotated[
        tuple[str, ...],
        Option(
            "--ignore",
            values.names("KEY"),
            Group.SERVER,
            "A field of the answer that may change, such as a time.",
        ),
    ] = ()
    evict: Annotated[
        tuple[str, ...],
        Option(
            "--evict",
            values.PATHS.named("PATH"),
            Group.RUNS,
            "Drop this from the page cache before each start.",
        ),
    ] = ()
    disclose: Annotated[
        dict[str, str],
        Option(
            "--disclose",
            values.mapping("ITEM=TEXT", _read_disclosed),
            Group.SERVER,
            "What cannot be detected, like 'model=GPT-2, 124M'.",
        ),
    ] = Field(default_factory=dict)


class Service(Record):
    """Says how fast the server answered. Each sample sums up the requests of one run."""

    latency_s: Samples
    """The median latency of a run's requests."""
    slowest_s: Samples
    requests_per_s: Samples


class ColdStarts(Record):
    """Gives the times of the cold starts under no system."""

    error: str | None
    cold_start_s: Samples | None
    phases_s: dict[str, Samples]
    service: Service | None
    warm_up: dict[str, float]


class ServeResult(Record):
    """Gives the times of one snapshot system on one storage."""

    system: str
    storage: str
    configuration: str
    launches_as_given: bool
    """If this is true, nothing runs beside the server, and the overhead can only be noise."""
    error: str | None
    bytes: int | None
    """The snapshot's size, or None if the system left nothing in the storage."""
    cold_start_s: Samples | None
    """The time of a cold start under the system."""
    snapshot_s: Samples | None
    restore_s: Samples | None
    speedup: Ratio | None
    """The time of the baseline's cold start, divided by that of the restore."""
    equal_answers: bool | None
    before: Service | None
    after: Service | None
    latency_over_baseline: Ratio | None
    """The latency after the restore, divided by the baseline's."""
    overhead: Overhead | None
    warm_up: dict[str, float]


class BenchServe(Measurement):
    """Compares a server's cold start with its restore from each system's snapshot."""

    kind: Literal["bench-serve"] = "bench-serve"
    inputs: ServeInputs
    baseline: ColdStarts
    results: tuple[ServeResult, ...]
