"""From each rank's answers to an engine's result. A run takes as long as its slowest rank."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from checkpace._bench import ratios
from checkpace._bench.training.engines import KNOWN, OURS
from checkpace._bench.training.messages import Timed
from checkpace._bench.training.rounds import Case, Rounds
from checkpace._core import samples
from checkpace._core.documents.bench import CLOCKS, LIMIT_OF, MACHINE, Fresh, Limits, Result, WarmUp
from checkpace._core.documents.measured import Comparison, Overhead, Samples
from checkpace._core.locations.folder import Folder

T = TypeVar("T")


def _slowest(runs: Sequence[Sequence[T]], clock: Callable[[T], float]) -> Samples | None:
    return samples.summary_if_any(max(map(clock, ranks)) for ranks in runs)


def fresh(rounds: Rounds) -> Fresh | None:
    start_s = _slowest(rounds.starts, lambda each: each.start_s)
    step_s = _slowest(rounds.starts, lambda each: each.step_s)
    return Fresh(start_s=start_s, step_s=step_s) if start_s and step_s else None


def limits(rounds: Rounds) -> Iterator[Limits]:
    for at, storage in enumerate(rounds.inputs.storages if rounds.limits else ()):
        clocks = {
            name: samples.summary(max(getattr(r, name)[at] for r in run) for run in rounds.limits)
            for name in LIMIT_OF.values()
        }
        yield Limits(storage=storage, **clocks)


def is_staged(case: Case) -> bool:
    return not isinstance(case.place, Folder) and case.engine in KNOWN.keys() - {OURS}


def configuration(case: Case) -> str | None:
    if case.engine not in KNOWN:
        return case.saves[0][0].configuration if case.saves else None
    staged = "; written to a local folder and then uploaded, and the reverse"
    return KNOWN[case.engine].configuration + staged * is_staged(case)


def result(case: Case, start: Fresh | None, workload: str, hardware: str) -> Result:
    timed = [[rank.timed for rank in run] for run in case.saves]
    first_blocked_s = _slowest(case.saves, lambda each: each.first.blocked_s)
    first_durable_s = _slowest(case.saves, lambda each: each.first.durable_s)
    step_s = _slowest(case.restores, lambda each: each.step_s)
    differed = sorted({name for run in case.restores for rank in run for name in rank.differed})
    return Result(
        engine=case.engine,
        storage=case.storage,
        configuration=configuration(case) or "not stated",
        error=case.error,
        bytes=case.bytes,
        blocked_s=_slowest(timed, lambda each: each.blocked_s),
        added_s=_slowest(timed, _added_s),
        durable_s=_slowest(timed, lambda each: each.durable_s),
        load_s=_slowest(case.restores, lambda each: each.load_s),
        restore_s=_slowest(case.restores, lambda each: each.restore_s),
        lag_s=_slowest(timed, lambda each: each.durable_s - each.blocked_s),
        slowdown_s=_slowest(timed, lambda each: each.busy_s - each.quiet_s),
        warm_up=WarmUp(blocked_s=first_blocked_s, durable_s=first_durable_s)
        if first_blocked_s and first_durable_s
        else None,
        overhead=_overhead(case, workload, hardware) if timed else None,
        identical=not differed if case.restores else None,
        differed=tuple(differed),
        step_s=step_s,
        step_over_fresh=ratios.ratio_if_any(step_s, start.step_s if start else None),
    )


def _added_s(save: Timed) -> float:
    # A save cannot cost the steps more than it lasted. The rest was a slow step of their own.
    return save.blocked_s + min(max(save.busy_s - save.quiet_s, 0), save.durable_s)


def _overhead(case: Case, workload: str, hardware: str) -> Overhead:
    timed = [run[0].timed for run in case.saves]
    # Within each run, as the count of steps varies between them.
    slower = samples.summary(each.busy_s / each.quiet_s for each in timed)
    return Overhead.model_validate(
        ratios.excess(ratios.paired(slower))
        | {
            "workload": workload,
            "hardware": hardware,
            "window_s": statistics.median(each.busy_s for each in timed),
            "window": "the steps from a save's return until it is durable",
        }
    )


def _clocks(result: Result) -> dict[str, Samples | None]:
    first = result.warm_up.blocked_s if result.warm_up else None
    return {clock: getattr(result, clock) for clock in CLOCKS} | {"first_blocked_s": first}


def comparisons(
    results: Sequence[Result], machine: Sequence[Limits], baseline: str | None
) -> Iterator[Comparison]:
    """Each engine against the baseline and the machine, and checkpace against every other."""
    results = [each for each in results if each.identical is not False]
    for one in results:
        labels = {"name": one.engine, "storage": one.storage}
        for other in results:
            wanted = one.engine == OURS or other.engine == baseline
            if wanted and other is not one and other.storage == one.storage:
                for clock, above in _clocks(one).items():
                    below = _clocks(other)[clock]
                    yield from ratios.compared(
                        above, below, against=other.engine, clock=clock, **labels
                    )
        for limit in (each for each in machine if each.storage == one.storage):
            for clock, name in LIMIT_OF.items():
                above, below = getattr(one, clock), getattr(limit, name)
                yield from ratios.compared(above, below, against=MACHINE, clock=clock, **labels)
