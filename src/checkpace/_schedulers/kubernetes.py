"""Read `kubectl get pods -o json` as a table of attempts, each made of one job's pods.

`pods` turns one pod into its runs. This module joins the listings, works out what became of the
pods that disappeared between them, and groups each job's runs into attempts.
"""

import math
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import msgspec
import polars as pl

from checkpace._core.endings import AttemptEnd
from checkpace._core.wording import counted
from checkpace._schedulers.jobs import JobReader, SnapshotTable
from checkpace._schedulers.pods import RUNNING, STATES, VANISHED, Pod, PodRun
from checkpace._tables import columns, json_tables
from checkpace._tables.formats import TableFile
from checkpace._tables.table import InputTable, text_batch

_LISTING_OR_POD = re.compile(rb'"items"\s*:\s*\[\s*[{\]]|"kind"\s*:\s*"Pod"')
_COLUMNS = ["job", "name", "namespace", "state", "start", "end", "gpus", "nodes", "nodelist"]
# A lost node's pods are deleted five minutes after their peers notice, and a peer that waits in
# a collective gives up after as much as thirty.
_SAME_END_S = 2400.0


class _KubectlOutput(msgspec.Struct):
    """A listing, which has `items`, or else a single pod."""

    kind: Any = None
    items: list[msgspec.Raw] | None = None


class _JobKey(NamedTuple):
    namespace: str
    name: str


class _RunKey(NamedTuple):
    job: _JobKey
    pod: str
    start: float


class _PodListing(NamedTuple):
    time: float
    """A listing does not say when it was made, so its latest timestamp stands for that."""
    namespaces: set[str]


class _PodAttempt(NamedTuple):
    start: float
    end: float
    state: str
    runs: list[PodRun]


class PodReader(JobReader):
    """A reader of pod listings, or of single pods, one after another."""

    own_states = STATES
    sees_what_runs = True

    @classmethod
    def open_table(cls, file: TableFile) -> InputTable | None:
        documents = file.json_documents(_LISTING_OR_POD)
        if not documents:
            return None
        outputs = [document.decode(_KubectlOutput) for document in documents]
        if all(output.kind == "Pod" for output in outputs):
            return PodTable(file.name, [document.text for document in documents])
        if any(output.items is None for output in outputs):
            return None
        table = PodTable(file.name, outputs[0].items or [])
        for output in outputs[1:]:
            table.absorb(PodTable(file.name, output.items or []))
        return table


class PodTable(SnapshotTable):
    """The runs of the pods in one listing, and in those that it has absorbed."""

    format = "kubernetes"
    place = "pod"
    combined_name = "the set of pod listings"

    def __init__(self, name: str, items: list[msgspec.Raw]) -> None:
        super().__init__(name, _COLUMNS)
        self._runs: dict[_RunKey, PodRun] = {}
        self._first_pods: dict[_JobKey, tuple[int, dict[str, str]]] = {}
        """The position and the labels of each job's first pod."""
        self._restarts: dict[tuple[_JobKey, str], int] = {}
        self._services: set[_JobKey] = set()
        latest, namespaces = 0.0, set()
        for number, item in enumerate(items, 1):
            pod = json_tables.decode(f"{name}, {self.place} {number}", item, Pod)
            runs = self._add_pod(pod, number)
            latest = max(latest, pod.last_seen, *(run.end for run in runs))
            namespaces.add(pod.metadata.namespace)
        self._listings = [_PodListing(latest, namespaces)]
        self._last_listed = dict.fromkeys(self._runs, 0)
        """The index of the last listing that holds each run."""
        self._update_label_columns()

    def absorb(self, later: Self) -> None:
        """Join a later listing pod by pod, as each may lack other pods of the same attempt."""
        self.rows += later.rows
        self.left_out += later.left_out
        self._first_pods = later._first_pods | self._first_pods
        self._services |= later._services
        for key, index in later._last_listed.items():
            self._last_listed[key] = len(self._listings) + index
        earliest = self._listings[-1].time
        for listing in later._listings:
            self._listings.append(listing._replace(time=max(listing.time, earliest)))
        for pod, restarts in later._restarts.items():
            self._restarts[pod] = max(restarts, self._restarts.get(pod, 0))
        for key, run in later._runs.items():
            self._add_run(key, run)
        self._update_label_columns()

    def batches(self, wanted: Sequence[str]) -> Iterator[pl.DataFrame]:
        jobs = {job: self._close_running(job, runs) for job, runs in self._runs_by_job().items()}
        self._add_findings(sum(run.state == VANISHED for runs in jobs.values() for run in runs))
        rows, numbers = [], []
        for job, runs in jobs.items():
            number, labels = self._first_pods[job]
            attempts = list(_group_into_attempts(runs))
            self.leave_out("is one of a job's pods", max(len(runs) - len(attempts), 0))
            for attempt in attempts:
                row = labels | _as_row(job, attempt)
                rows.append([row.get(name) for name in wanted])
                numbers.append(number)
        yield text_batch(rows, numbers, wanted)

    def _add_pod(self, pod: Pod, number: int) -> list[PodRun]:
        """Note a pod's runs, and return them."""
        if pod.kind != "Pod":
            self.leave_out("is not a pod")
            return []
        try:
            runs = pod.runs()
        except msgspec.ValidationError:
            raise self.error(number, "asks for GPUs that are not a number. Mend it.") from None
        if not runs:
            self.leave_out("never ran")
            return []
        job = _JobKey(pod.metadata.namespace, pod.job)
        if pod.is_service:
            self._services.add(job)
        self._first_pods.setdefault(job, (number, pod.metadata.labels or {}))
        self._restarts[job, pod.metadata.name] = pod.main.restart_count
        for run in runs:
            self._add_run(_RunKey(job, run.pod, run.start), run)
        return runs

    def _add_run(self, key: _RunKey, run: PodRun) -> None:
        """Note a run. Of two records of it, keep the one that tells more about its end."""
        if known := self._runs.get(key):
            self.leave_out("repeats a pod")
            run = min(run, known, key=lambda record: (_precedence(record), -record.end))
        self._runs[key] = run

    def _update_label_columns(self) -> None:
        names = {name for _, labels in self._first_pods.values() for name in labels}
        self.label_columns = sorted(names - set(_COLUMNS))

    def _runs_by_job(self) -> dict[_JobKey, list[PodRun]]:
        """Group the runs by job. Services are left out, unless there is nothing else."""
        jobs = defaultdict(list)
        has_jobs = len(self._services) < len(self._first_pods)
        for key, run in self._runs.items():
            if has_jobs and key.job in self._services:
                self.leave_out("is a service with no GPU, not a job")
            else:
                jobs[key.job].append(run)
        return jobs

    def _close_running(self, job: _JobKey, runs: list[PodRun]) -> list[PodRun]:
        """Give an end to each run that was still going on when it was last listed."""
        starts = sorted(run.start for run in runs)
        return [self._close(job, run, starts) if run.state == RUNNING else run for run in runs]

    def _close(self, job: _JobKey, run: PodRun, starts: list[float]) -> PodRun:
        """End a run at its last listing, or mark it as vanished if a later listing lacks it.

        A vanished run ended before the next time on record, and before its job's next start.
        """
        index = self._last_listed[_RunKey(job, run.pod, run.start)]
        last_seen = self._listings[index].time
        later_times = self._times_listed(job.namespace, after=index)
        gone = next(later_times, None)
        if not gone:
            return replace(run, end=last_seen)
        following = bisect_right(starts, last_seen)
        if following < len(starts):
            # That listing's own last time may be stale, but a newer one is not.
            newer = next((time for time in later_times if time > gone), math.inf)
            gone = min(starts[following], newer)
        return replace(run, state=VANISHED, end=gone)

    def _times_listed(self, namespace: str, *, after: int) -> Iterator[float]:
        """Yield the times of the later listings that would have shown a pod of this namespace."""
        for index in range(after + 1, len(self._listings)):
            listing = self._listings[index]
            if namespace in listing.namespaces or not listing.namespaces:
                yield listing.time

    def _add_findings(self, vanished: int) -> None:
        self.add_finding(
            code="pods_missing",
            message=f"{self.name} lists only the pods that still exist. Preempted and evicted "
            "pods, and those of a lost node, are usually deleted, so the true rate is likely "
            "higher. Running pods count up to the listing's last time. Save a listing every "
            "minute or so, and pass them all.",
        )
        if vanished:
            self.add_finding(
                code="pods_vanished",
                message=f"{counted(vanished, 'pod')} ran in one listing and had gone by the next. "
                "Nothing says why or just when, so the downtime after them is understated. A plan "
                "allows for their being interruptions or not, unless --treat Vanished=preemption "
                "or --treat Vanished=censored says which.",
            )
        described = Counter((key.job, key.pod) for key in self._runs)
        unseen = sum(max(count - described[pod], 0) for pod, count in self._restarts.items())
        if unseen:
            self.add_finding(
                code="restarts_missing",
                message=f"{self.name} counts {counted(unseen, 'earlier run')} that it does not "
                "describe: a pod keeps only its last two. They are left out. With "
                "restartPolicy: Never each run is a pod of its own.",
            )


def _precedence(run: PodRun) -> float:
    """Rank a run's end. Among several pods' ends, the lowest is taken for the attempt's."""
    if run.state == VANISHED:
        # It may have been an interruption, so it ranks between the sure ones and the rest.
        return AttemptEnd.CRASH + 0.5
    meaning = STATES.get(columns.key(run.state))
    # An unknown reason comes first, so that it is reported and not hidden by a peer's.
    return meaning.end if meaning else -1


def _group_into_attempts(runs: list[PodRun]) -> Iterator[_PodAttempt]:
    """Make an attempt of runs that overlap in time. It ends when the first is interrupted."""
    waiting = sorted(runs, key=lambda run: run.start, reverse=True)
    while waiting:
        members: list[PodRun] = []
        interrupted, last_end = math.inf, waiting[-1].start
        while waiting and (not members or waiting[-1].start < min(interrupted, last_end)):
            run = waiting.pop()
            members.append(run)
            last_end = max(last_end, run.end)
            if _precedence(run) < AttemptEnd.COMPLETED:
                interrupted = min(interrupted, run.end)
        end = min(interrupted, last_end)
        if interrupted > last_end and any(run.state == RUNNING for run in members):
            state = RUNNING
        else:
            # Peers crash when one pod is lost, so every end at about that time is considered.
            ended_together = [run for run in members if run.end <= end + _SAME_END_S]
            state = min(ended_together, key=_precedence).state
        yield _PodAttempt(members[0].start, end, state, members)
        waiting += _survivors(members, end, waiting[-1].start if waiting else None)


def _survivors(members: list[PodRun], end: float, next_start: float | None) -> list[PodRun]:
    """Return the rest of the runs that outlive an attempt, which carry on in the next one."""
    resumed = end if next_start is None else min(next_start, end + _SAME_END_S)
    survivors = []
    for run in members:
        # A running pod that no peer comes back to is only idling, and does no training.
        outlives = next_start is not None if run.state == RUNNING else run.end > end + _SAME_END_S
        if outlives and run.end > resumed:
            survivors.append(replace(run, start=resumed))
    return survivors


def _as_row(job: _JobKey, attempt: _PodAttempt) -> dict[str, str]:
    gpus, nodes = _gpus_and_nodes(attempt)
    return {
        "job": f"{job.namespace}/{job.name}",
        "name": job.name,
        "namespace": job.namespace,
        "state": attempt.state,
        "start": str(attempt.start),
        "end": str(attempt.end),
        "gpus": str(gpus),
        "nodes": str(nodes),
        "nodelist": ",".join(sorted({run.node for run in attempt.runs})),
    }


def _gpus_and_nodes(attempt: _PodAttempt) -> tuple[float, float]:
    """Return an attempt's size. Where its pods took turns, this is the mean over its time."""
    # A launcher's node does no training.
    runs = [run for run in attempt.runs if run.gpus] or attempt.runs
    # A pod that restarted is in the list twice, but held its GPUs once.
    gpus_by_pod = {run.pod: run.gpus for run in runs}
    nodes = len({run.node for run in runs})
    length = attempt.end - attempt.start
    shares = [(min(run.end, attempt.end) - run.start) / length if length > 0 else 1 for run in runs]
    if sum(shares) >= 0.9 * len(gpus_by_pod):
        return sum(gpus_by_pod.values()), nodes
    mean_gpus = sum(run.gpus * share for run, share in zip(runs, shares, strict=True))
    return round(mean_gpus, 4), round(min(sum(shares), nodes), 4)
