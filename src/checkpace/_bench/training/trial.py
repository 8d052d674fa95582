"""One process of one engine: restore the run before, train, and save twice."""

import pkgutil
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import perf_counter
from typing import Any

import psutil

from checkpace._bench.training import engines, trees, workloads
from checkpace._bench.training.keeping import Keeping
from checkpace._bench.training.messages import Answer, Job, Restored, Saved, Timed
from checkpace._bench.training.own import resolve
from checkpace._bench.training.shapes import SHAPES
from checkpace._bench.training.stepping import Stepping, settle
from checkpace._bench.training.team import Team
from checkpace._core.errors import InputError
from checkpace._pacing.waiting import waiter

STEPS_AFTER_A_START = 3
_STEPS_BESIDE_A_SAVE = 2
_MOST_NAMES = 20


class Trial:
    def __init__(self, job: Job, engine: str, rank: int, sync: Callable[[str], None]) -> None:
        self._job, self._rank = job, rank
        self._state, step = workloads.build(job.workload)
        self._steps = Stepping(step, Team())
        self._engine = _made(engine)
        takes_urls = getattr(self._engine, "takes_urls", False)
        self._keeping = Keeping(job.places[0], job.staging, sync, takes_urls=takes_urls)
        self._finisher = ThreadPoolExecutor(1)

    def answers(self) -> Iterator[Answer]:
        if self._job.expected is None:
            self._steps.once()
        else:
            yield self._restore(self._job.expected)
        if self._job.saves:
            yield self._save_twice()

    def _restore(self, expected: dict[str, int]) -> Restored:
        self._steps.team.all()
        began, read = perf_counter(), _read_bytes()
        self._keeping.fetch()
        self._engine.load(self._state, self._keeping.folder(f"run-{self._job.run - 1}"))
        trees.touch(self._state)
        settle()
        self._steps.team.all()
        loaded, read_after = perf_counter(), _read_bytes()
        found = trees.digests(self._state)
        self._steps.team.all()
        checking_s = perf_counter() - loaded
        self._steps.once()
        return Restored(
            load_s=loaded - began,
            restore_s=time.monotonic() - self._job.launched_s - checking_s,
            step_s=statistics.median(self._steps.quiet(STEPS_AFTER_A_START)),
            read_bytes=None if read is None or read_after is None else read_after - read,
            differed=sorted({name for name, _ in found.items() ^ expected.items()})[:_MOST_NAMES],
        )

    def _save_twice(self) -> Saved:
        self._keeping.begin("warm-up", self._rank)
        first = self._save("warm-up")
        self._keeping.begin(name := f"run-{self._job.run}", self._rank)
        # A user's workload may have a slow step now and then, which every run would else meet.
        later = self._job.run % 8 * (self._job.workload not in SHAPES)
        quiet = self._steps.quiet(_STEPS_BESIDE_A_SAVE + later)
        trees.align_buffers(self._state)
        digests = trees.digests(self._state)
        timed = self._save(name)
        timed.quiet_s *= statistics.fmean(quiet + self._steps.quiet(_STEPS_BESIDE_A_SAVE))
        configuration = getattr(self._engine, "configuration", None)
        return Saved(first, timed, digests, configuration and str(configuration))

    def _save(self, name: str) -> Timed:
        """`quiet_s` is left as a count of steps, since their usual pace is not yet known."""
        place = self._keeping.place
        throttled = place.throttled
        self._steps.team.all()
        began = perf_counter()
        future = self._engine.save(self._state, self._keeping.folder(name))
        settle()
        self._steps.team.all()
        blocked_s = perf_counter() - began
        wait = (lambda: None) if future is None else waiter(future, "The engine's save returned")

        def finish() -> tuple[float, int]:
            told = getattr(wait(), "throttled", 0)
            self._keeping.finish()
            return perf_counter() - began, told + place.throttled - throttled

        finished = self._finisher.submit(finish)
        # A rank's error must end its loop at once, as the others' syncs wait for it.
        busy = self._steps.until(lambda _: finished.done() and bool(finished.result()))
        durable_s, throttled = finished.result()
        return Timed(blocked_s, durable_s, sum(busy), len(busy), throttled)


def _made(name: str) -> Any:
    if known := engines.KNOWN.get(name):
        return pkgutil.resolve_name(f"{engines.__name__}.{known.maker}")()
    return own_engine(name)()


def own_engine(name: str) -> Any:
    kind = resolve(name, "--engine")
    if isinstance(kind, type) and not (hasattr(kind, "save") and hasattr(kind, "load")):
        raise InputError(
            f"--engine {name} lacks a method. Give it save(state, folder) and load(state, folder)."
        )
    return kind


def _read_bytes() -> int | None:
    with suppress(AttributeError, psutil.Error, ValueError):
        return psutil.Process().io_counters().read_bytes
    return None
