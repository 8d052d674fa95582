"""The order of a serving benchmark's launches, and what they measured. Round 0 warms up."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from checkpace._bench.noise import Usage
from checkpace._bench.runs import rotated
from checkpace._bench.serving import answers
from checkpace._bench.serving.client import Client, Failure, Served
from checkpace._bench.serving.server import Server
from checkpace._bench.serving.systems import System
from checkpace._core import host, page_cache, processes, scratch
from checkpace._core.documents.measured import Storage
from checkpace._core.documents.serve import COLD_START, ServeInputs
from checkpace._core.errors import InputError
from checkpace._core.locations.base import described
from checkpace._core.locations.folder import Folder
from checkpace._core.vocabulary import Progress

_GRACE_S = 10
_REMIND_S = 30


@dataclass
class Life:
    cold_start_s: float
    phases_s: dict[str, float]
    before: Served
    answers: list[answers.Fields]


@dataclass
class Revival:
    life: Life
    snapshot_s: float
    bytes: int
    restore_s: float
    after: Served
    answers: list[answers.Fields]


@dataclass
class Case:
    system: System
    storage: str
    folder: Path
    version: str | None = None
    runs: list[Revival] = field(default_factory=list)
    mapped: dict[Path, int] = field(default_factory=dict)
    error: str | None = None


@dataclass
class Rounds:
    inputs: ServeInputs
    systems: list[System]
    client: Client
    progress: Progress | None
    storages: list[Storage] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)
    baseline: list[Life] = field(default_factory=list)
    baseline_error: str | None = None
    left: list[str] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage.now)
    _local: Path = Path()

    def run(self) -> None:
        with ExitStack() as stack:
            self._open(stack)
            done, runs = 0, self.inputs.runs
            for run in range(runs + 1):
                for case in rotated([None, *self.cases], run):
                    if self.baseline_error or all(each.error for each in self.cases):
                        return
                    name = case.system.name if case else COLD_START
                    doing = f"{f'Run {run} of {runs}' if run else 'Warm-up'}: {name}"
                    tell = partial(self._tell, doing, done, (runs + 1) * (len(self.cases) + 1))
                    tell("")
                    self._try(case, tell)
                    done += 1

    def _tell(self, doing: str, done: int, total: int, more: str) -> None:
        if self.progress:
            self.progress(f"{doing}: {more}" if more else doing, done, total)

    def _open(self, stack: ExitStack) -> None:
        name = scratch.new_name()
        local = scratch.scratch(tempfile.gettempdir(), name, self.left)
        self._local = Path(stack.enter_context(local).url)
        for number, given in enumerate(self.inputs.storages):
            place = stack.enter_context(scratch.scratch(given, f"{name}-{number}", self.left))
            self.storages.append(host.storage(given, place))
            self.cases += [Case(each, given, Path(place.url, "snapshot")) for each in self.systems]

    def _try(self, case: Case | None, tell: Callable[[str], None]) -> None:
        try:
            if case is None:
                with self._server(None, self._local / "snapshot", tell) as server:
                    self.baseline.append(self._live(server))
            elif not case.error:
                with self._server(case.system, case.folder, tell) as server:
                    case.runs.append(self._revive(case, server))
        except (Failure, OSError) as error:
            message = str(error) if isinstance(error, Failure) else described(error)
            if case:
                case.error = message
            elif self.baseline:
                self.baseline_error = message
            else:
                raise InputError(message) from None

    @contextmanager
    def _server(
        self, system: System | None, folder: Path, tell: Callable[[str], None]
    ) -> Iterator[Server]:
        logs = self._local / "logs"
        # Python holds back what it prints to a file, and the phases go by when a line appears.
        env = {"PYTHONUNBUFFERED": "1", **(system.env if system else {})}
        with ExitStack() as stack:
            for each in (logs, folder):
                each.mkdir(mode=0o700)
                stack.callback(shutil.rmtree, each, ignore_errors=True)
            family = stack.enter_context(processes.process_tree(logs / "server.log", env, _GRACE_S))
            server = Server(self.inputs, self.client, family, system, folder)
            stack.callback(server.stop)
            stack.enter_context(_reminding(lambda: tell(server.waiting_for or "still at work")))
            yield server
        server.require_free("after its end")

    def _live(self, server: Server) -> Life:
        self._evict()
        cold_start_s, phases_s, first = server.launch()
        return Life(cold_start_s, phases_s, *self._serve(first))

    def _revive(self, case: Case, server: Server) -> Revival:
        system = case.system
        if system.show_version and not case.version:
            with suppress(Failure):
                lines = server.run(system.filled("show_version", (), {}), 60).strip().splitlines()
                case.version = next(iter(lines), "").removeprefix("Version:").strip()[:100]
        life = self._live(server)
        evicted = {real for path in self.inputs.evict for real in page_cache.real_files(Path(path))}
        case.mapped = {path: size for path, size in server.mapped().items() if path not in evicted}
        snapshot_s = server.snapshot(system)
        size = sum(scratch.files(Folder(case.folder, 0)).values())
        self._evict(case.folder)
        restore_s, first = server.restore(system)
        return Revival(life, snapshot_s, size, restore_s, *self._serve(first))

    def _serve(self, first: bytes) -> tuple[Served, list[answers.Fields]]:
        served, later = self.client.serve(self.inputs.requests, self.inputs.concurrency)
        return served, [answers.fields(each, self.inputs.ignore) for each in (first, *later)]

    def _evict(self, *also: Path) -> None:
        for path in (*map(Path, self.inputs.evict), *also):
            page_cache.evict(path)


@contextmanager
def _reminding(tell: Callable[[], None]) -> Iterator[None]:
    """On a thread, as a server that is loading may hold one request for an hour."""
    done = threading.Event()

    def remind() -> None:
        pause_s = _REMIND_S
        while not done.wait(pause_s):
            tell()
            pause_s = min(2 * pause_s, 300)

    thread = threading.Thread(target=remind, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
