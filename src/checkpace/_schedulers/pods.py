"""Decode a Kubernetes pod, and work out from its status each time that it ran."""

import re
from dataclasses import dataclass
from datetime import datetime
from operator import attrgetter
from typing import Annotated

import msgspec
from msgspec import field

from checkpace._core.endings import (
    COMMON_STATES,
    AttemptEnd,
    StateMeaning,
    StopReason,
    states_meaning,
)

RUNNING = "Running"
VANISHED = "Vanished"
"""The state of a pod that ran in one listing and was gone from a later one."""
STATES = {
    **COMMON_STATES,
    **states_meaning(AttemptEnd.HARDWARE, "deletionbytaintmanager deletionbypodgc"),
    **states_meaning(
        AttemptEnd.PREEMPTION,
        "preemptionbyscheduler preemptionbykubescheduler evictionbyevictionapi "
        "terminationbykubelet",
    ),
    "vanished": StateMeaning(AttemptEnd.CENSORED, StopReason.VANISHED),
}
"""A run's state is the reason of the pod's DisruptionTarget condition, or else a plain word."""

_JOB_LABELS = (
    "jobset.sigs.k8s.io/jobset-name",
    "training.kubeflow.org/job-name",
    "volcano.sh/job-name",
    "ray.io/cluster",
    "batch.kubernetes.io/job-name",
    "job-name",
)
# Their pods are replicas that fail alone, not parts of one job.
_REPLICATING_OWNERS = ("ReplicaSet", "DaemonSet", "Node")
_GPU_RESOURCE = re.compile(r"/(gpu(\.shared)?|mig-.*|tpu|neuron|gaudi)$")
_STATE_OF_POD_REASON = {
    "Evicted": "Evicted",
    "Preempting": "Preempted",
    "Shutdown": "TerminationByKubelet",
    "NodeShutdown": "TerminationByKubelet",
    "Terminated": "TerminationByKubelet",
    "NodeLost": "NodeLost",
    "DeadlineExceeded": "DeadlineExceeded",
}


class _ApiObject(msgspec.Struct, rename="camel"):
    """An object of the Kubernetes API, with only the fields that are read."""


class _PodOwner(_ApiObject):
    kind: str = ""
    name: str = ""


class _PodMetadata(_ApiObject):
    name: str
    namespace: str = "default"
    labels: dict[str, str] | None = None
    owner_references: list[_PodOwner] | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None


class _ContainerResources(_ApiObject):
    limits: dict[str, str | float] | None = None
    requests: dict[str, str | float] | None = None


class _Container(_ApiObject):
    name: str = ""
    resources: _ContainerResources = field(default_factory=_ContainerResources)

    @property
    def gpus(self) -> float:
        asked = (self.resources.requests or {}) | (self.resources.limits or {})
        return sum(
            msgspec.convert(count, float, strict=False)
            for name, count in asked.items()
            if _GPU_RESOURCE.search(name)
        )


class _PodSpec(_ApiObject):
    containers: list[_Container] = []
    node_name: str | None = None


class _ContainerRun(_ApiObject):
    started_at: datetime | None = None
    finished_at: datetime | None = None
    exit_code: int = 0
    reason: str | None = None


class _ContainerState(_ApiObject):
    running: _ContainerRun | None = None
    terminated: _ContainerRun | None = None


class _ContainerStatus(_ApiObject):
    name: str = ""
    restart_count: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0
    state: _ContainerState = field(default_factory=_ContainerState)
    last_state: _ContainerState = field(default_factory=_ContainerState)


class _PodCondition(_ApiObject):
    type: str = ""
    status: str = ""
    reason: str | None = None
    last_transition_time: datetime | None = None


class _PodStatus(_ApiObject):
    phase: str | None = None
    reason: str | None = None
    start_time: datetime | None = None
    conditions: list[_PodCondition] | None = None
    container_statuses: list[_ContainerStatus] | None = None


@dataclass(frozen=True)
class PodRun:
    """One start of a pod's main container. While it runs, `end` is when it was last seen."""

    start: float
    end: float
    state: str
    gpus: float
    node: str
    pod: str


class Pod(_ApiObject):
    """One item of `kubectl get pods -o json`."""

    metadata: _PodMetadata
    kind: str = "Pod"
    spec: _PodSpec = field(default_factory=_PodSpec)
    status: _PodStatus = field(default_factory=_PodStatus)

    @property
    def job(self) -> str:
        """The name of its job, from a label or an owner. A pod with neither is its own job."""
        labels = self.metadata.labels or {}
        owners = self.metadata.owner_references or []
        names = [labels[label] for label in _JOB_LABELS if label in labels]
        names += [owner.name for owner in owners if owner.kind not in _REPLICATING_OWNERS]
        return names[0] if names else self.metadata.name

    @property
    def is_service(self) -> bool:
        """Whether it is one replica of a service that has no GPU."""
        owners = self.metadata.owner_references or []
        replica = any(owner.kind in (*_REPLICATING_OWNERS, "StatefulSet") for owner in owners)
        return replica and not any(container.gpus for container in self.spec.containers)

    @property
    def main(self) -> _ContainerStatus:
        """The container with the most GPUs, or the first. A sidecar's end is not the job's."""
        name = max(self.spec.containers, key=attrgetter("gpus"), default=_Container()).name
        statuses = self.status.container_statuses or [_ContainerStatus()]
        return next((status for status in statuses if status.name == name), statuses[0])

    @property
    def last_seen(self) -> float:
        """The latest time among its conditions, or 0."""
        times = (condition.last_transition_time for condition in self.status.conditions or ())
        return max((time.timestamp() for time in times if time), default=0)

    def runs(self) -> list[PodRun]:
        """Return the runs that it still describes: at most the current one and the one before."""
        gpus = sum(container.gpus for container in self.spec.containers)
        node, pod = self.spec.node_name or "", self.metadata.name
        current = self.main.state.terminated or self.main.state.running
        periods = [period for period in (self.main.last_state.terminated, current) if period]
        # A container that failed to start is given the epoch for its start.
        started = [period for period in periods if (_seconds(period.started_at) or 0) > 0]
        disruption, when = self._disruption()
        if disruption and not started and self.status.start_time and self.main.state.terminated:
            # The kubelet lost track of the container, as it does in an eviction.
            started = [_ContainerRun(started_at=self.status.start_time)]
        runs = []
        for period in started:
            start, end = _seconds(period.started_at) or 0, _seconds(period.finished_at)
            state = _container_state(period)
            # A disruption after the last run had ended by itself is not what ended it.
            if disruption and period is started[-1] and (current or not end or when <= end):
                state, end = disruption, end or when
            runs.append(PodRun(start, max(start, end or 0), state, gpus, node, pod))
        return runs

    def _disruption(self) -> tuple[str | None, float]:
        """Return why and when the cluster ended the pod. Its container shows only a kill."""
        for condition in self.status.conditions or ():
            if condition.type == "DisruptionTarget" and condition.status == "True":
                when = _seconds(condition.last_transition_time) or self.last_seen
                return condition.reason or "DisruptionTarget", when
        if self.status.reason in _STATE_OF_POD_REASON:
            return _STATE_OF_POD_REASON[self.status.reason], self.last_seen
        ended = self.main.state.terminated
        deadline = _seconds(self.metadata.deletion_timestamp)
        if deadline and ended and ended.exit_code and ended.reason != "OOMKilled":
            # The timestamp is the end of the grace period, not the time of the request.
            asked = deadline - (self.metadata.deletion_grace_period_seconds or 30)
            if ended.exit_code in (137, 143) or (_seconds(ended.finished_at) or 0) >= asked:
                return "Cancelled", self.last_seen
        return None, 0


def _container_state(period: _ContainerRun) -> str:
    """Return the state that the container's own status gives."""
    if period.finished_at is None:
        return RUNNING
    if period.reason == "OOMKilled":
        return "OOMKilled"
    return "Error" if period.exit_code else "Completed"


def _seconds(time: datetime | None) -> float | None:
    return time.timestamp() if time else None
