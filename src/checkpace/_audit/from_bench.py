"""A claim from one of checkpace's own measurements."""

import json
from collections.abc import Iterator
from pathlib import PurePath
from statistics import median
from typing import Any

from checkpace._audit.arithmetic import claims_in, judged
from checkpace._audit.figures import Figure
from checkpace._audit.reading import names
from checkpace._core.documents.audit import (
    Claim,
    Clock,
    Evidence,
    Item,
    Overhead,
    Ratio,
    Row,
    Setup,
)
from checkpace._core.documents.bench import LIMIT_OF, MACHINE, Bench, Result
from checkpace._core.documents.measured import Comparison, Samples
from checkpace._core.documents.plausible import require_plausible
from checkpace._core.documents.serve import COLD_START, BenchServe, ServeResult
from checkpace._core.wording import figure, seconds

_CLOCKS: dict[Clock, str] = {"save": "added_s", "load": "load_s", "restore": "restore_s"}
Timings = dict[tuple[str, str, str], Samples | None]
"""By the name, the storage and the clock."""


class _Lines:
    """Where the JSON has each key, found in the order in which they are written."""

    def __init__(self, text: str) -> None:
        self._text, self._at, self._line = text, 0, 1

    def next(self, key: str) -> int:
        if (found := self._text.find(f"{json.dumps(key)}:", self._at)) >= 0:
            self._line += self._text.count("\n", self._at, found)
            self._at = found + 1
        return self._line

    @classmethod
    def after(cls, text: str, key: str) -> "_Lines":
        lines = cls(text)
        lines.next(key)
        return lines


def from_bench(document: Bench | BenchServe, text: str, path: str) -> Claim:
    lines, items = _Lines.after(text, "disclosure"), {}
    for key, item in document.disclosure:
        lines.next(key)
        quoted = (Evidence(line=lines.next("text"), text=item.text),)
        items[key] = Item(status=item.status, evidence=quoted * (item.status != "missing"))
    training = isinstance(document, Bench)
    counts = {"bytes": tuple(each.bytes for each in _results(document))}
    if isinstance(document, Bench):
        counts["parameters"] = (document.workload.parameters,)
    require_plausible(counts, path)
    timings = _of_training(document) if isinstance(document, Bench) else _of_serving(document)
    lines = _Lines.after(text, "comparisons")
    ratios = [_ratio(each, timings, lines.next("ratio")) for each in document.comparisons]
    lines = _Lines.after(text, "results")
    places = [lines.next("engine" if training else "system") for _ in document.results]
    return Claim.model_validate(
        {
            "file": path,
            "read_as": document.kind,
            "name": PurePath(path).name,
            "source": document.command,
            "machine_read": False,
            "has_benchmark": True,
            "items": items,
            "ratios": [each for each in ratios if each],
            "setup": _setup(document, timings),
            "rows": list(_rows(document, timings, places)),
            "overheads": [
                Overhead(
                    line=line,
                    claimed=f"{found.share:+.0%}",
                    workload=found.workload,
                    hardware=found.hardware,
                    window=found.window,
                )
                for line, each in zip(places, _results(document), strict=True)
                if (found := each.overhead)
            ],
            "worse": [
                f"{each.name} took {figure(each.ratio)} times as long as {each.against} on "
                f"{each.clock}{'' if each.beyond_noise else ', within the noise'}."
                for each in document.worse
            ],
        }
    )


def _results(document: Bench | BenchServe) -> tuple[Result | ServeResult, ...]:
    return document.results


def _of_training(bench: Bench) -> Timings:
    timings: Timings = {}
    for each in bench.results:
        for clock, value in each:
            if isinstance(value, Samples):
                timings[each.engine, each.storage, clock] = value
        first = each.warm_up.blocked_s if each.warm_up else None
        timings[each.engine, each.storage, "first_blocked_s"] = first
    for limits in bench.limits:
        for clock, key in LIMIT_OF.items():
            timings[MACHINE, limits.storage, clock] = getattr(limits, key)
    return timings


def _of_serving(bench: BenchServe) -> Timings:
    timings: Timings = {}
    for each in bench.results:
        cold, after = bench.baseline.service, each.after
        timings[each.system, each.storage, "restore_s"] = each.restore_s
        timings[each.system, each.storage, "latency_s"] = after.latency_s if after else None
        timings[COLD_START, each.storage, "restore_s"] = bench.baseline.cold_start_s
        timings[COLD_START, each.storage, "latency_s"] = cold.latency_s if cold else None
    return timings


def _ratio(stated: Comparison, timings: Timings, line: int) -> Ratio | None:
    """Computed again from the samples."""
    sides = [
        timings.get((name, stated.storage, stated.clock)) for name in (stated.name, stated.against)
    ]
    found = [
        Figure(seconds(value), value, 0, "time")
        for each in sides
        if each and (value := median(each.samples)) > 0
    ]
    claimed = next(claims_in(f"{stated.ratio:.3f}x"), None)
    return claimed and judged(
        line, claimed, [(found[0], found[1])] if len(found) == 2 else [], "multiple"
    )


def _setup(document: Bench | BenchServe, timings: Timings) -> Setup:
    machine, said = document.machine, document.disclosure
    shared: dict[str, Any] = {
        "capture": document.capture,
        "hardware": [
            found[0] if (found := names.ACCELERATOR.search(each)) else each
            for each in machine.accelerators or [f"{machine.cores} cores of {machine.cpu}"]
        ],
        "accelerators": sum(machine.accelerators.values()) or None,
        "storage": list(dict.fromkeys(each.file_system for each in document.storages)),
        "runs": min((len(each.samples) for each in timings.values() if each), default=None),
    }
    if isinstance(document, Bench):
        return Setup(
            purpose="training",
            saves="the training state",
            models=(document.workload.name,),
            engines=("PyTorch",),
            stops="first-step",
            baseline=document.inputs.baseline,
            baseline_stops="first-step",
            **shared,
        )
    model = names.MODEL.search(said.model.text)
    named = model[0] if model else said.model.text.partition(",")[0]
    return Setup(
        purpose="serving",
        saves="the whole process",
        models=(named,) * (said.model.status != "missing"),
        engines=tuple(dict.fromkeys(each[0] for each in names.ENGINE.finditer(said.engine.text))),
        stops="first-answer",
        baseline="cold start",
        baseline_stops="first-answer",
        **shared,
    )


def _rows(document: Bench | BenchServe, timings: Timings, lines: list[int]) -> Iterator[Row]:
    bench = document if isinstance(document, Bench) else None
    baseline = bench.inputs.baseline or "" if bench else COLD_START
    model = next(iter(_setup(document, timings).models), None)
    for line, result in zip(lines, _results(document), strict=True):
        name = result.engine if isinstance(result, Result) else result.system
        for clock, key in _CLOCKS.items():
            own, other = (timings.get((each, result.storage, key)) for each in (name, baseline))
            lag = timings.get((name, result.storage, "lag_s")) if clock == "save" else None
            if own and own.median > 0:
                yield Row(
                    line=line,
                    clock=clock,
                    time_s=own.median,
                    baseline_s=other.median if other and other is not own else None,
                    lag_s=lag.median if lag else None,
                    system=name + f" on {result.storage}" * (len(document.storages) > 1),
                    model=model,
                    parameters=bench.workload.parameters if bench else None,
                    bytes=result.bytes,
                )
