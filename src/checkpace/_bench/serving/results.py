"""From the server's lives to the baseline and each system's result, with the warm-up apart."""

import statistics
from collections.abc import Iterator, Sequence

from checkpace._bench import ratios
from checkpace._bench.serving import answers
from checkpace._bench.serving.client import Served
from checkpace._bench.serving.rounds import Case, Rounds
from checkpace._core import samples
from checkpace._core.documents.measured import Comparison, Overhead, Samples
from checkpace._core.documents.serve import COLD_START, Baseline, ServeResult, Service
from checkpace._core.wording import counted


def baseline(rounds: Rounds) -> Baseline:
    first, *lives = rounds.baseline
    names = dict.fromkeys(name for life in lives for name in life.phases_s)
    return Baseline(
        error=rounds.baseline_error,
        cold_start_s=samples.summary_if_any(life.cold_start_s for life in lives),
        phases_s={
            name: samples.summary(life.phases_s[name] for life in lives if name in life.phases_s)
            for name in names
        },
        service=_service([life.before for life in lives]),
        warm_up={"cold_start_s": first.cold_start_s},
    )


def _service(runs: Sequence[Served]) -> Service | None:
    columns = zip(Served._fields, zip(*runs, strict=True), strict=False)
    return Service(**{name: samples.summary(each) for name, each in columns}) if runs else None


def _latency(service: Service | None) -> Samples | None:
    return service.latency_s if service else None


def varying(rounds: Rounds) -> set[str]:
    """The fields that differ between answers of one launch, before any snapshot."""
    lives = [*rounds.baseline, *(run.life for case in rounds.cases for run in case.runs)]
    return {path for life in lives for path in answers.differing(life.answers)}


def changed(rounds: Rounds, case: Case) -> set[str]:
    """With a restore, or from what every cold start under no system answered."""
    found = (answers.differing([*run.life.answers, *run.answers]) for run in case.runs)
    paths = set().union(*found)
    if len(bare := [life.answers[0] for life in rounds.baseline]) > 1:
        under = [run.answers[0] for run in case.runs]
        paths |= answers.differing([*bare, *under]) - answers.differing(bare)
    return paths - varying(rounds)


def result(rounds: Rounds, case: Case, base: Baseline, workload: str, hardware: str) -> ServeResult:
    inputs, runs = rounds.inputs, case.runs[1:]
    restore_s = samples.summary_if_any(each.restore_s for each in runs)
    before = _service([each.life.before for each in runs])
    after = _service([each.after for each in runs])
    usual = _latency(base.service)
    slower = ratios.ratio_if_any(_latency(before), usual)
    where = {
        "workload": workload,
        "hardware": hardware,
        "window_s": before and inputs.requests / before.requests_per_s.median,
        "window": f"{counted(inputs.requests, 'request')} in each run, {inputs.concurrency} at a "
        "time, before the snapshot",
    }
    equal = True if case.runs and case.runs[0].answers[0] and not varying(rounds) else None
    return ServeResult(
        system=case.system.name,
        storage=case.storage,
        configuration=case.system.configuration,
        launches_as_given=case.system.launches_as_given,
        error=case.error,
        bytes=statistics.median_high([each.bytes for each in case.runs] or [0]) or None,
        cold_start_s=samples.summary_if_any(each.life.cold_start_s for each in runs),
        snapshot_s=samples.summary_if_any(each.snapshot_s for each in runs),
        restore_s=restore_s,
        speedup=ratios.ratio_if_any(base.cold_start_s, restore_s),
        equal_answers=False if changed(rounds, case) else equal,
        before=before,
        after=after,
        latency_over_baseline=ratios.ratio_if_any(_latency(after), usual),
        overhead=Overhead.model_validate(ratios.excess(slower) | where) if slower else None,
        warm_up={
            name: seconds
            for each in case.runs[:1]
            for name, seconds in (
                ("cold_start_s", each.life.cold_start_s),
                ("snapshot_s", each.snapshot_s),
                ("restore_s", each.restore_s),
            )
        },
    )


def comparisons(results: Sequence[ServeResult], base: Baseline) -> Iterator[Comparison]:
    usual = _latency(base.service)
    for each in results:
        labels = {"name": each.system, "against": COLD_START, "storage": each.storage}
        yield from ratios.compared(each.restore_s, base.cold_start_s, clock="restore_s", **labels)
        latency_s = _latency(each.after)
        yield from ratios.compared(latency_s, usual, clock="latency_s", **labels)
