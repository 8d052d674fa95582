"""Reduce the raw timings to the baseline and a result for each system, with the warm-up apart."""

import statistics
from collections.abc import Iterator, Sequence

from checkpace._bench import ratios
from checkpace._bench.serving import answers
from checkpace._bench.serving.client import RequestTimes
from checkpace._bench.serving.rounds import ServingRounds, SystemCase
from checkpace._core import samples
from checkpace._core.documents.measured import Comparison, Samples
from checkpace._core.documents.serve import COLD_START, ColdStarts, ServeResult, Service
from checkpace._core.wording import counted


def summarize_baseline(rounds: ServingRounds) -> ColdStarts:
    warm_up, *starts = rounds.baseline
    phases_s: dict[str, list[float]] = {}
    for start in starts:
        for name, phase_s in start.phases_s.items():
            phases_s.setdefault(name, []).append(phase_s)
    return ColdStarts(
        error=rounds.baseline_error,
        cold_start_s=samples.summary_if_any(start.cold_start_s for start in starts),
        phases_s={name: samples.summary(times) for name, times in phases_s.items()},
        service=_summarize_requests([start.requests for start in starts]),
        warm_up={"cold_start_s": warm_up.cold_start_s},
    )


def summarize_system(
    rounds: ServingRounds, case: SystemCase, baseline: ColdStarts, workload: str, hardware: str
) -> ServeResult:
    inputs, runs = rounds.inputs, case.runs[1:]
    restore_s = samples.summary_if_any(run.restore_s for run in runs)
    before = _summarize_requests([run.cold_start.requests for run in runs])
    after = _summarize_requests([run.requests for run in runs])
    overhead = None
    if before and baseline.service:
        overhead = ratios.overhead(
            ratios.ratio(before.latency_s, baseline.service.latency_s),
            workload=workload,
            hardware=hardware,
            window_s=inputs.requests / before.requests_per_s.median,
            window=f"{counted(inputs.requests, 'request')} in each run, {inputs.concurrency} at a "
            "time, before the snapshot",
        )
    return ServeResult(
        system=case.system.name,
        storage=case.storage,
        configuration=case.system.configuration,
        launches_as_given=case.system.launches_as_given,
        error=case.error,
        bytes=_snapshot_bytes(case),
        cold_start_s=samples.summary_if_any(run.cold_start.cold_start_s for run in runs),
        snapshot_s=samples.summary_if_any(run.snapshot_s for run in runs),
        restore_s=restore_s,
        speedup=ratios.ratio_if_any(baseline.cold_start_s, restore_s),
        equal_answers=_has_equal_answers(rounds, case),
        before=before,
        after=after,
        latency_over_baseline=ratios.ratio_if_any(_latency(after), _latency(baseline.service)),
        overhead=overhead,
        warm_up=_warm_up(case),
    )


def _summarize_requests(runs: Sequence[RequestTimes]) -> Service | None:
    if not runs:
        return None
    return Service(
        latency_s=samples.summary(run.latency_s for run in runs),
        slowest_s=samples.summary(run.slowest_s for run in runs),
        requests_per_s=samples.summary(run.requests_per_s for run in runs),
    )


def _latency(service: Service | None) -> Samples | None:
    return service.latency_s if service else None


def _snapshot_bytes(case: SystemCase) -> int | None:
    """Return the snapshots' median size, or None if the system left nothing in the storage."""
    if not case.runs:
        return None
    return statistics.median_high(run.bytes for run in case.runs) or None


def _warm_up(case: SystemCase) -> dict[str, float]:
    if not case.runs:
        return {}
    first = case.runs[0]
    return {
        "cold_start_s": first.cold_start.cold_start_s,
        "snapshot_s": first.snapshot_s,
        "restore_s": first.restore_s,
    }


def _has_equal_answers(rounds: ServingRounds, case: SystemCase) -> bool | None:
    """Tell whether the answers stayed the same, or return None if that cannot be shown."""
    if changed_fields(rounds, case):
        return False
    has_fields = bool(case.runs and case.runs[0].answers[0])
    return True if has_fields and not varying_fields(rounds) else None


def varying_fields(rounds: ServingRounds) -> set[str]:
    """Return the fields that differ between the answers of one launch, before any snapshot."""
    starts = [*rounds.baseline, *(run.cold_start for case in rounds.cases for run in case.runs)]
    return {path for start in starts for path in answers.differing(start.answers)}


def changed_fields(rounds: ServingRounds, case: SystemCase) -> set[str]:
    """Return the fields that a system changed, leaving out those that vary in any case."""
    changed: set[str] = set()
    for run in case.runs:
        changed |= answers.differing([*run.cold_start.answers, *run.answers])
    # A system may also break the server at its launch. That shows in a field on which all of the
    # baseline's launches agree.
    usual = [start.answers[0] for start in rounds.baseline]
    if len(usual) > 1:
        restored = [run.answers[0] for run in case.runs]
        changed |= answers.differing([*usual, *restored]) - answers.differing(usual)
    return changed - varying_fields(rounds)


def comparisons(results: Sequence[ServeResult], baseline: ColdStarts) -> Iterator[Comparison]:
    """Compare each system's restore, and its latency afterwards, with those of a cold start."""
    for result in results:
        for clock, timings, reference in (
            ("restore_s", result.restore_s, baseline.cold_start_s),
            ("latency_s", _latency(result.after), _latency(baseline.service)),
        ):
            yield from ratios.compare(
                timings,
                reference,
                name=result.system,
                against=COLD_START,
                storage=result.storage,
                clock=clock,
            )
