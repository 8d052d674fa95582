"""The order of a benchmark's processes, and what they measured.

Each engine's process restores what its process of the round before saved, and then saves for the
next. So there is one more round than there are runs, and one engine's failure is its own.
"""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from checkpace._bench.noise import Usage
from checkpace._bench.runs import rotated
from checkpace._bench.training import room
from checkpace._bench.training.engines import KNOWN, OURS
from checkpace._bench.training.launching import Launchers, failure, of_kind
from checkpace._bench.training.messages import Facts, Job, Limit, Restored, Saved, Started
from checkpace._core import host, page_cache, scratch
from checkpace._core.documents.bench import BenchInputs
from checkpace._core.documents.measured import Storage
from checkpace._core.errors import InputError
from checkpace._core.locations.base import Location, described
from checkpace._core.locations.folder import Folder
from checkpace._core.vocabulary import Progress


@dataclass
class Case:
    """An engine on a storage. Each run holds every rank's answer."""

    engine: str
    storage: str
    place: Location
    saves: list[list[Saved]] = field(default_factory=list)
    restores: list[list[Restored]] = field(default_factory=list)
    digests: dict[str, int] = field(default_factory=dict)
    bytes: int | None = None
    error: str | None = None


@dataclass
class Rounds:
    inputs: BenchInputs
    launchers: Launchers
    progress: Progress | None
    facts: list[Facts] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)
    starts: list[list[Started]] = field(default_factory=list)
    limits: list[list[Limit]] = field(default_factory=list)
    limits_error: str | None = None
    left: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage.now)
    _name: str = ""
    _local: Path = Path()
    _places: list[Location] = field(default_factory=list)

    def run(self) -> None:
        self._name = self.launchers.gather(scratch.new_name)[0]
        with ExitStack() as stack:
            self.launchers.gather(lambda: self._open(stack))
            self._tell("Sizing the workload", 0, None)
            self._size()
            total, done = (self.inputs.runs + 1) * (len(self.cases) + 1) - 1, 0
            for run in range(self.inputs.runs + 1):
                fresh: list[Case | None] = [None] * (run < self.inputs.runs)
                for case in rotated([*fresh, *self.cases], run):
                    if all(each.error for each in self.cases):
                        return
                    doing = case.engine if case else "a fresh start, and the machine's limits"
                    self._tell(f"Round {run + 1} of {self.inputs.runs + 1}: {doing}", done, total)
                    self._trial(case, run) if case else self._fresh()
                    done += 1

    def _tell(self, doing: str, done: int, total: int | None) -> None:
        if self.progress:
            self.progress(doing, done, total)

    def _open(self, stack: ExitStack) -> None:
        local = scratch.scratch(tempfile.gettempdir(), self._name, self.left)
        self._local = Path(stack.enter_context(local).url)
        for number, given in enumerate(self.inputs.storages):
            place = stack.enter_context(scratch.scratch(given, f"{self._name}-{number}", self.left))
            self._places.append(place)
            self.storages.append(host.storage(given, place))
            for at, engine in enumerate(self.inputs.engines):
                self.cases.append(Case(engine, given, scratch.inside(place, f"engine-{at}")))

    def _size(self) -> None:
        inputs = self.inputs
        own = [each for each in inputs.engines if each not in KNOWN]
        job = Job(workload=inputs.workload, own_engines=own)
        answers = self.launchers.run(job, self._local, self._name)
        if failed := failure(answers):
            raise InputError(
                failed.message
                if failed.bad_input
                else f"--workload {inputs.workload} failed before any save. {failed.message}. "
                "Call it and its step in Python to see more."
            )
        self.facts = of_kind(answers, Facts)
        if not self.facts:
            raise InputError(f"--workload {inputs.workload} ended its process. Let it return.")
        folders = [
            (given, place, len(inputs.engines) + 1)
            for given, place in zip(inputs.storages, self._places, strict=True)
            if isinstance(place, Folder)
        ]
        if len(folders) < len(self._places) and set(inputs.engines) - {OURS}:
            folders.append((f"{self._local.parent} (TMPDIR)", Folder(self._local, 0), 1))
        mine, local_ranks = self.facts[self.launchers.rank], self.launchers.local_size
        self.launchers.gather(lambda: room.check(inputs.workload, mine, local_ranks, folders))

    def _fresh(self) -> None:
        if self.limits_error:
            return
        places = [scratch.inside(each, "limits") for each in self._places]
        for place in places:
            _tried(place.make)
        job = Job(workload=self.inputs.workload, places=[each.url for each in places])
        answers = self.launchers.run(job, self._local, self._name)
        self.facts = of_kind(answers, Facts) or self.facts
        self.starts += filter(None, [of_kind(answers, Started)])
        self.limits += filter(None, [of_kind(answers, Limit)])
        if failed := failure(answers):
            self.limits_error = failed.message
            for place in places:
                self._clear(place)

    def _trial(self, case: Case, run: int) -> None:
        if case.error:
            return
        if self.launchers.leads_node and isinstance(case.place, Folder):
            page_cache.evict(case.place.path)
        job = Job(
            workload=self.inputs.workload,
            engine=case.engine,
            places=[case.place.url],
            staging=str(self._local / "staging"),
            run=run,
            expected=case.digests if run else None,
            saves=run < self.inputs.runs,
        )
        answers = self.launchers.run(job, self._local, self._name)
        case.digests = self.launchers.digests
        case.restores += filter(None, [of_kind(answers, Restored)])
        case.saves += filter(None, [of_kind(answers, Saved)])
        if failed := failure(answers):
            case.error = failed.message
        elif len(case.saves) + len(case.restores) < 2 * run + job.saves:
            case.error = "It ended its process before the run was over"
        elif job.saves:
            case.bytes, case.error = self.launchers.gather(lambda: self._measure(case))[0]
        self.launchers.gather(lambda: self._tidy(case))

    def _measure(self, case: Case) -> tuple[int | None, str | None]:
        try:
            size = sum(scratch.files(case.place).values()) if self.launchers.rank == 0 else 1
        except OSError as error:
            return case.bytes, described(error)
        return size or None, None if size else "It wrote nothing in the folder that it was given"

    def _tidy(self, case: Case) -> None:
        if self.launchers.leads_node:
            _tried(lambda: scratch.remove(Folder(self._local, 0), "staging"))
        if case.error:
            # What filled the disk must not fail the other engines too.
            self._clear(case.place)

    def _clear(self, place: Location) -> None:
        if self.launchers.rank == 0:
            _tried(lambda: scratch.remove(place))


def _tried(work: Callable[[], object]) -> None:
    """For what fails again later, in a place that reports it."""
    with suppress(OSError):
        work()
