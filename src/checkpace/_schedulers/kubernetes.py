"""`kubectl get pods -o json` as a table of attempts, each made of one job's pods."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec
import polars as pl

from checkpace._core.endings import AttemptEnd
from checkpace._core.findings import Finding
from checkpace._core.wording import counted
from checkpace._schedulers.pods import Pod, Run
from checkpace._schedulers.states import usual_end
from checkpace._tables import json_text
from checkpace._tables.table import Table, text_frame

_COLUMNS = ["job", "name", "namespace", "state", "start", "end", "gpus", "nodes", "nodelist"]
# A lost node's pods are deleted five minutes after their peers notice, and a peer that waits in
# a collective gives up after as much as thirty.
_SAME_END_S = 2400.0
_VANISHED = "Vanished"

Job = tuple[str, str]
"""A namespace and a name."""


class Pods(Table):
    format = "kubernetes"
    place = "pod"

    def __init__(self, name: str, items: list[msgspec.Raw]) -> None:
        super().__init__(name, _COLUMNS)
        self._runs: dict[tuple[Job, str, float], Run] = {}
        self._first: dict[Job, tuple[int, dict[str, str]]] = {}
        self._restarts: dict[tuple[Job, str], int] = {}
        self._services: set[Job] = set()
        now, namespaces = 0.0, set()
        for number, item in enumerate(items, 1):
            pod = json_text.decode(f"{name}, {self.place} {number}", item, Pod)
            try:
                runs = pod.runs() if pod.kind == "Pod" else []
            except msgspec.ValidationError:
                raise self.error(number, "asks for GPUs that are not a number. Mend it.") from None
            now = max(now, pod.last_seen, *(run.end for run in runs))
            namespaces.add(pod.metadata.namespace)
            if not runs:
                self.leave_out("never ran" if pod.kind == "Pod" else "is not a pod")
                continue
            job = (pod.metadata.namespace, pod.job)
            if pod.is_service:
                self._services.add(job)
            self._first.setdefault(job, (number, pod.metadata.labels or {}))
            self._restarts[job, pod.metadata.name] = pod.main.restart_count
            for run in runs:
                self._add(job, run)
        # A listing does not say when it was made, so its last time stands for that.
        self._listings = [(now, namespaces)]
        self._last_listed = dict.fromkeys(self._runs, 0)
        self._name_labels()

    def absorb(self, other: "Pods") -> None:
        """Join a later listing pod by pod, as each may lack other pods of the same attempt."""
        self.rows += other.rows
        self.left_out += other.left_out
        self._first = other._first | self._first
        self._services |= other._services
        earlier = len(self._listings)
        self._last_listed |= {key: earlier + index for key, index in other._last_listed.items()}
        self._listings += [(max(now, self._listings[-1][0]), each) for now, each in other._listings]
        for pod, restarts in other._restarts.items():
            self._restarts[pod] = max(restarts, self._restarts.get(pod, 0))
        for (job, _, _), run in other._runs.items():
            self._add(job, run)
        self._name_labels()

    def _add(self, job: Job, run: Run) -> None:
        if known := self._runs.get((job, run.pod, run.start)):
            self.leave_out("repeats a pod")
            run = min(run, known, key=lambda each: (_rank(each), -each.end))
        self._runs[job, run.pod, run.start] = run

    def _name_labels(self) -> None:
        labels = {label for _, labels in self._first.values() for label in labels}
        self.label_columns = sorted(labels - set(_COLUMNS))

    def _with_ends(self, job: Job, runs: list[Run]) -> list[Run]:
        """A running pod lasts until its last listing. One that a later listing lacks ended before
        the next time on record, and before its job's next pod started."""
        starts, ended = sorted(run.start for run in runs), []
        for run in runs:
            if run.state == "Running":
                index = self._last_listed[job, run.pod, run.start]
                run = replace(run, end=self._listings[index][0])
                later = map(self._listings.__getitem__, range(index + 1, len(self._listings)))
                times = (now for now, seen in later if job[0] in seen or not seen)
                if gone := next(times, None):
                    if following := starts[bisect_right(starts, run.end) :][:1]:
                        # That listing's own last time may be stale, but a newer one is not.
                        gone = min(*following, next((now for now in times if now > gone), math.inf))
                    run = replace(run, state=_VANISHED, end=gone)
            ended.append(run)
        return ended

    def batches(self, wanted: Sequence[str]) -> Iterator[pl.DataFrame]:
        described = Counter((job, pod) for job, pod, _ in self._runs)
        unseen = sum(max(count - described[pod], 0) for pod, count in self._restarts.items())
        jobs: defaultdict[Job, list[Run]] = defaultdict(list)
        has_jobs = len(self._services) < len(self._first)
        for (key, _, _), run in self._runs.items():
            if has_jobs and key in self._services:
                self.leave_out("is a service with no GPU, not a job")
            else:
                jobs[key].append(run)
        jobs.update({job: self._with_ends(job, runs) for job, runs in jobs.items()})
        vanished = sum(run.state == _VANISHED for runs in jobs.values() for run in runs)
        self.findings += _findings(self.name, unseen, vanished)
        rows, numbers = [], []
        for (namespace, job), runs in jobs.items():
            number, labels = self._first[namespace, job]
            attempts = list(_attempts(runs))
            self.leave_out("is one of a job's pods", max(len(runs) - len(attempts), 0))
            for start, end, state, members in attempts:
                nodes = sorted({run.node for run in members})
                size = _size(members, start, end)
                cells = (f"{namespace}/{job}", job, namespace, state, start, end, *size)
                row = labels | dict(zip(_COLUMNS, map(str, (*cells, ",".join(nodes))), strict=True))
                rows.append([row.get(name) for name in wanted])
                numbers.append(number)
        yield text_frame(rows, numbers, wanted)


def _size(members: list[Run], start: float, end: float) -> tuple[float, float]:
    """GPUs and nodes. Where the pods took turns, as for many completions, these are means."""
    # A launcher's node does no training.
    members = [run for run in members if run.gpus] or members
    # A pod that restarted is in the list twice, but held its GPUs once.
    gpus = {run.pod: run.gpus for run in members}
    nodes = len({run.node for run in members})
    shares = [
        (min(run.end, end) - run.start) / (end - start) if end > start else 1 for run in members
    ]
    if sum(shares) >= 0.9 * len(gpus):
        return sum(gpus.values()), nodes
    held = sum(run.gpus * share for run, share in zip(members, shares, strict=True))
    return round(held, 4), round(min(sum(shares), nodes), 4)


def _rank(run: Run) -> float:
    if run.state == _VANISHED:
        return AttemptEnd.CRASH + 0.5
    # An unknown reason comes first, so that it is reported rather than hidden by a peer's.
    end = usual_end(run.state)
    return -1 if end is None else end


def _attempts(runs: list[Run]) -> Iterator[tuple[float, float, str, list[Run]]]:
    """Pods that overlap in time form an attempt, which ends when the first is interrupted."""
    waiting = sorted(runs, key=lambda run: run.start, reverse=True)
    while waiting:
        members: list[Run] = []
        interrupted, last = float("inf"), waiting[-1].start
        while waiting and (not members or waiting[-1].start < min(interrupted, last)):
            run = waiting.pop()
            members.append(run)
            last = max(last, run.end)
            if _rank(run) < AttemptEnd.COMPLETED:
                interrupted = min(interrupted, run.end)
        close = min(interrupted, last)
        # Peers crash when one pod is lost, so the cause is the weightiest among the pods.
        ending = [run for run in members if run.end <= close + _SAME_END_S]
        running = interrupted > last and any(run.state == "Running" for run in members)
        state = "Running" if running else min(ending, key=_rank).state
        yield members[0].start, close, state, members
        # Pods that outlive the interruption carry on in the next attempt.
        resumed = min(waiting[-1].start, close + _SAME_END_S) if waiting else close
        # One that merely idles, with no peer coming back, does no training.
        survivors = [
            run
            for run in members
            if (waiting if run.state == "Running" else run.end > close + _SAME_END_S)
        ]
        waiting += [replace(run, start=resumed) for run in survivors if run.end > resumed]


def _findings(name: str, unseen: int, vanished: int) -> list[Finding]:
    findings = [
        Finding(
            code="pods_missing",
            message=f"{name} lists only the pods that still exist. Preempted and evicted pods, "
            "and those of a lost node, are usually deleted, so the true rate is likely higher. "
            "Running pods count up to the listing's last time. Save a listing every minute or "
            "so, and pass them all.",
        )
    ]
    if vanished:
        findings.append(
            Finding(
                code="pods_vanished",
                message=f"{counted(vanished, 'pod')} ran in one listing and had gone by the next. "
                "Nothing says why or just when, so the downtime after them is understated. A plan "
                "allows for their being interruptions or not, unless --treat Vanished=preemption "
                "or --treat Vanished=censored says which.",
            )
        )
    if unseen:
        findings.append(
            Finding(
                code="restarts_missing",
                message=f"{name} counts {counted(unseen, 'earlier run')} that it does not "
                "describe: a pod keeps only its last two. They are left out. With "
                "restartPolicy: Never each run is a pod of its own.",
            )
        )
    return findings
