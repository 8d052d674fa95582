from collections.abc import Iterable
from importlib.util import find_spec

from checkpace._api.arguments import Names, Path, items, storages
from checkpace._bench.runs import MOST_RUNS
from checkpace._bench.training import engines, own
from checkpace._bench.training.measure import measure
from checkpace._bench.training.shapes import SHAPES
from checkpace._core import units
from checkpace._core.documents.bench import Bench, BenchInputs
from checkpace._core.errors import InputError, not_installed, quote
from checkpace._core.vocabulary import Progress
from checkpace._core.wording import listing


def bench(
    *,
    workload: str = "gpt2",
    engine: Names = engines.DEFAULT,
    storage: Path | Iterable[Path] = ".",
    baseline: str | None = None,
    runs: int = 10,
    timeout: units.Duration = "1h",
    on_progress: Progress | None = None,
) -> Bench:
    """Time each engine's saves and restores on each storage, during real training steps.

    The options are the flags of `checkpace bench`. Under torchrun every rank calls it, and gets
    the document. An engine that fails has an `error` in its result. On Ctrl-C, the
    KeyboardInterrupt's `document` holds the results so far. Raises `InputError` for bad input.
    """
    if not find_spec("torch"):
        raise not_installed("torch", "torch")
    given = items(engine) if isinstance(engine, Iterable) else [engine]
    names = [name for each in given for name in _engines(each, "--engine")]
    if baseline is not None:
        baseline = _named(baseline, "--baseline", engines.KNOWN, "module:Class")
        names += _engines(baseline, "--baseline")
    if not names:
        raise InputError("--engine is empty. Name one, like checkpace.")
    peers = [each for each in ("torch-save", *names) if each in names and each != engines.OURS]
    inputs = BenchInputs(
        workload=_named(workload, "--workload", SHAPES, "module:function"),
        engines=tuple(dict.fromkeys(names)),
        storages=storages(storage),
        baseline=baseline or next(iter(peers), None),
        runs=units.count(runs, "--runs", most=MOST_RUNS),
        timeout_s=units.duration(timeout, "--timeout"),
    )
    return measure(inputs, on_progress)


def _named(given: str, flag: str, known: Iterable[str], form: str) -> str:
    if not isinstance(given, str):
        raise InputError(f"{flag} is {given!r:.60}. A new process imports it, so name it: {form}")
    if own.is_own(given):
        return given
    if (name := engines.spelled(given)) not in known:
        choices = listing([*known, f"your own {form}"], most=20, word="or")
        raise InputError(f"{flag} {quote(given)} is not known. Use {choices}.")
    return name


def _engines(given: str, flag: str) -> list[str]:
    name = _named(given, flag, [*engines.KNOWN, "all"], "module:Class")
    names = list(engines.KNOWN) if name == "all" else [name]
    for each in names:
        if each in engines.KNOWN and not engines.is_installed(each):
            raise not_installed(engines.KNOWN[each].package, "bench")
    return names
