"""Launch the server for the baseline and under each system in turn, and keep the raw timings."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from checkpace._bench.findings import CpuUsage
from checkpace._bench.runs import rotated
from checkpace._bench.serving import answers
from checkpace._bench.serving.client import Client, RequestTimes, ServingError
from checkpace._bench.serving.server import Server
from checkpace._bench.serving.systems import System
from checkpace._core import host, processes, scratch
from checkpace._core.documents.measured import Storage
from checkpace._core.documents.serve import COLD_START, ServeInputs
from checkpace._core.errors import InputError
from checkpace._core.files import evict_from_page_cache, real_files
from checkpace._core.locations.base import described
from checkpace._core.locations.folder import Folder
from checkpace._core.vocabulary import Progress

_GRACE_S = 10
_FIRST_REMINDER_S = 30
_LONGEST_SILENCE_S = 300


@dataclass
class ColdStart:
    """Holds what was measured from a launch until any snapshot."""

    cold_start_s: float
    phases_s: dict[str, float]
    requests: RequestTimes
    answers: list[answers.Fields]


@dataclass
class SystemRun:
    """Holds what one run under a system measured. Its requests and answers follow the restore."""

    cold_start: ColdStart
    snapshot_s: float
    bytes: int
    restore_s: float
    requests: RequestTimes
    answers: list[answers.Fields]


@dataclass
class SystemCase:
    """Collects the runs of one system on one storage. The first run is the warm-up."""

    system: System
    storage: str
    folder: Path
    version: str | None = None
    runs: list[SystemRun] = field(default_factory=list)
    mapped_files: dict[Path, int] = field(default_factory=dict)
    error: str | None = None


class ServingRounds:
    """Runs the benchmark. Its attributes hold what has been measured, even if it is interrupted."""

    def __init__(
        self, inputs: ServeInputs, systems: list[System], client: Client, progress: Progress | None
    ) -> None:
        self.inputs, self.systems = inputs, systems
        self.storages: list[Storage] = []
        self.cases: list[SystemCase] = []
        self.baseline: list[ColdStart] = []
        """The cold starts under no system. The first is the warm-up."""
        self.baseline_error: str | None = None
        self.not_removed: list[str] = []
        self.cpu_at_start = CpuUsage.now()
        self._client, self._progress = client, progress
        self._temporary = Path()
        self._stage, self._launches = "", 0

    def run(self) -> None:
        """Run a round to warm up, and then one for each of --runs."""
        with ExitStack() as stack:
            self._make_scratch_folders(stack)
            runs = self.inputs.runs
            for run in range(runs + 1):
                round_name = f"Run {run} of {runs}" if run else "Warm-up"
                # None stands for the baseline.
                for case in rotated([None, *self.cases], run):
                    if self.baseline_error or all(other.error for other in self.cases):
                        return
                    self._stage = f"{round_name}: {case.system.name if case else COLD_START}"
                    self._show_progress()
                    if case is None:
                        self._run_baseline()
                    elif not case.error:
                        self._run_system(case)
                    self._launches += 1

    def _show_progress(self, detail: str = "") -> None:
        if self._progress:
            text = f"{self._stage}: {detail}" if detail else self._stage
            self._progress(text, self._launches, (self.inputs.runs + 1) * (len(self.cases) + 1))

    def _make_scratch_folders(self, stack: ExitStack) -> None:
        """Make a folder in TMPDIR and one in each storage, which `stack` will remove."""
        name = scratch.new_name()

        def make(parent: str, name: str) -> Folder:
            folder = stack.enter_context(scratch.scratch(parent, name, self.not_removed))
            assert isinstance(folder, Folder)
            return folder

        self._temporary = Path(make(tempfile.gettempdir(), name).url)
        for number, storage in enumerate(self.inputs.storages):
            folder = make(storage, f"{name}-{number}")
            self.storages.append(host.storage(storage, folder))
            for system in self.systems:
                self.cases.append(SystemCase(system, storage, Path(folder.url, "snapshot")))

    def _run_baseline(self) -> None:
        try:
            with self._server(None, self._temporary / "snapshot") as server:
                self.baseline.append(self._cold_start(server))
        except (ServingError, OSError) as error:
            if not self.baseline:
                # The server has never answered, so its command or its address must be wrong.
                raise InputError(_message(error)) from None
            self.baseline_error = _message(error)

    def _run_system(self, case: SystemCase) -> None:
        try:
            with self._server(case.system, case.folder) as server:
                if case.system.show_version and not case.version:
                    case.version = _system_version(case.system, server)
                cold_start = self._cold_start(server)
                case.mapped_files = self._mapped_but_not_evicted(server)
                snapshot_s = server.snapshot()
                size = sum(scratch.files(Folder(case.folder, 0)).values())
                self._evict_from_page_cache(case.folder)
                restore_s, first_answer = server.restore()
                requests, fields = self._send_requests(first_answer)
                case.runs.append(
                    SystemRun(cold_start, snapshot_s, size, restore_s, requests, fields)
                )
        except (ServingError, OSError) as error:
            case.error = _message(error)

    @contextmanager
    def _server(self, system: System | None, snapshot_folder: Path) -> Iterator[Server]:
        """Give a server that is yet to be launched. Afterwards its processes and files are gone."""
        logs = self._temporary / "logs"
        # Python holds back what it prints to a file, and the phases go by when a line appears.
        env = {"PYTHONUNBUFFERED": "1"}
        if system:
            env |= system.env
        with ExitStack() as stack:
            for folder in (logs, snapshot_folder):
                folder.mkdir(mode=0o700)
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
            tree = stack.enter_context(processes.process_tree(logs / "server.log", env, _GRACE_S))
            server = Server(self.inputs, self._client, tree, system, snapshot_folder)
            stack.callback(server.run_stop_command)
            with _reminders(lambda: self._show_progress(server.waiting_for or "still at work")):
                yield server
        server.require_free_port("after its end")

    def _cold_start(self, server: Server) -> ColdStart:
        self._evict_from_page_cache()
        cold_start_s, phases_s, first_answer = server.launch()
        requests, fields = self._send_requests(first_answer)
        return ColdStart(cold_start_s, phases_s, requests, fields)

    def _send_requests(self, first_answer: bytes) -> tuple[RequestTimes, list[answers.Fields]]:
        """Time the requests. Return the fields of the first answer and of two later ones too."""
        inputs = self.inputs
        times, later_answers = self._client.time_requests(inputs.requests, inputs.concurrency)
        kept = [first_answer, *later_answers]
        return times, [answers.fields(answer, inputs.ignore) for answer in kept]

    def _mapped_but_not_evicted(self, server: Server) -> dict[Path, int]:
        evicted = {file for path in self.inputs.evict for file in real_files(Path(path))}
        return {path: size for path, size in server.mapped_files().items() if path not in evicted}

    def _evict_from_page_cache(self, *more: Path) -> None:
        for path in (*map(Path, self.inputs.evict), *more):
            evict_from_page_cache(path)


def _system_version(system: System, server: Server) -> str | None:
    """Return the first line that the system's `show_version` prints, or None if that fails."""
    try:
        lines = server.run(system.filled("show_version", (), {}), 60).strip().splitlines()
    except ServingError:
        return None
    return lines[0].removeprefix("Version:").strip()[:100] if lines else None


def _message(error: ServingError | OSError) -> str:
    return str(error) if isinstance(error, ServingError) else described(error)


@contextmanager
def _reminders(remind: Callable[[], None]) -> Iterator[None]:
    """Call `remind` at growing intervals until the block ends.

    It takes a thread, since a server that is loading may hold a single request for an hour.
    """
    done = threading.Event()

    def keep_reminding() -> None:
        pause_s = _FIRST_REMINDER_S
        while not done.wait(pause_s):
            remind()
            pause_s = min(2 * pause_s, _LONGEST_SILENCE_S)

    thread = threading.Thread(target=keep_reminding, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
