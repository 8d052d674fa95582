"""What a Kubernetes pod's status says of each time that it ran."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated

import msgspec
from msgspec import field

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
_POD_REASONS = {
    "Evicted": "Evicted",
    "Preempting": "Preempted",
    "Shutdown": "TerminationByKubelet",
    "NodeShutdown": "TerminationByKubelet",
    "Terminated": "TerminationByKubelet",
    "NodeLost": "NodeLost",
    "DeadlineExceeded": "DeadlineExceeded",
}


class _Struct(msgspec.Struct, rename="camel"):
    pass


class _Owner(_Struct):
    kind: str = ""
    name: str = ""


class _Metadata(_Struct):
    name: str
    namespace: str = "default"
    labels: dict[str, str] | None = None
    owner_references: list[_Owner] | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None


class _Resources(_Struct):
    limits: dict[str, str | float] | None = None
    requests: dict[str, str | float] | None = None


class _Container(_Struct):
    name: str = ""
    resources: _Resources = field(default_factory=_Resources)

    @property
    def gpus(self) -> float:
        asked = (self.resources.requests or {}) | (self.resources.limits or {})
        return sum(
            msgspec.convert(count, float, strict=False)
            for name, count in asked.items()
            if re.search(r"/(gpu(\.shared)?|mig-.*|tpu|neuron|gaudi)$", name)
        )


class _Spec(_Struct):
    containers: list[_Container] = []
    node_name: str | None = None


class _Period(_Struct):
    started_at: datetime | None = None
    finished_at: datetime | None = None
    exit_code: int = 0
    reason: str | None = None


class _ContainerState(_Struct):
    running: _Period | None = None
    terminated: _Period | None = None


class _ContainerStatus(_Struct):
    name: str = ""
    restart_count: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 0
    state: _ContainerState = field(default_factory=_ContainerState)
    last_state: _ContainerState = field(default_factory=_ContainerState)


class _Condition(_Struct):
    type: str = ""
    status: str = ""
    reason: str | None = None
    last_transition_time: datetime | None = None


class _Status(_Struct):
    phase: str | None = None
    reason: str | None = None
    start_time: datetime | None = None
    conditions: list[_Condition] | None = None
    container_statuses: list[_ContainerStatus] | None = None


@dataclass(frozen=True)
class Run:
    """One start of a pod's main container. While it runs, `end` is when it was last seen."""

    start: float
    end: float
    state: str
    gpus: float
    node: str
    pod: str


class Pod(_Struct):
    metadata: _Metadata
    kind: str = "Pod"
    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @property
    def job(self) -> str:
        labels = self.metadata.labels or {}
        owners = self.metadata.owner_references or []
        names = [labels[label] for label in _JOB_LABELS if label in labels]
        names += [owner.name for owner in owners if owner.kind not in _REPLICATING_OWNERS]
        return names[0] if names else self.metadata.name

    @property
    def is_service(self) -> bool:
        owners = self.metadata.owner_references or []
        replica = any(owner.kind in (*_REPLICATING_OWNERS, "StatefulSet") for owner in owners)
        return replica and not any(container.gpus for container in self.spec.containers)

    @property
    def main(self) -> _ContainerStatus:
        """The container with the most GPUs, or the first. A sidecar's end is not the job's."""
        name = max(self.spec.containers, key=lambda each: each.gpus, default=_Container()).name
        statuses = self.status.container_statuses or [_ContainerStatus()]
        return next((each for each in statuses if each.name == name), statuses[0])

    @property
    def last_seen(self) -> float:
        times = (each.last_transition_time for each in self.status.conditions or ())
        return max((time.timestamp() for time in times if time), default=0)

    def runs(self) -> list[Run]:
        gpus = sum(container.gpus for container in self.spec.containers)
        node, pod = self.spec.node_name or "", self.metadata.name
        current = self.main.state.terminated or self.main.state.running
        periods = [each for each in (self.main.last_state.terminated, current) if each]
        # A container that failed to start is given the epoch for its start.
        started = [each for each in periods if (_seconds(each.started_at) or 0) > 0]
        outside, when = self._ended_from_outside()
        if outside and not started and self.status.start_time and self.main.state.terminated:
            # The kubelet lost track of the container, as it does in an eviction.
            started = [_Period(started_at=self.status.start_time)]
        runs = []
        for period in started:
            start, end = _seconds(period.started_at) or 0, _seconds(period.finished_at)
            state = _own_end(period)
            if outside and period is started[-1] and (current or not end or when <= end):
                state, end = outside, end or when
            runs.append(Run(start, max(start, end or 0), state, gpus, node, pod))
        return runs

    def _ended_from_outside(self) -> tuple[str | None, float]:
        """Why and when. The container's own status only shows that it was killed."""
        for each in self.status.conditions or ():
            if each.type == "DisruptionTarget" and each.status == "True":
                when = _seconds(each.last_transition_time) or self.last_seen
                return each.reason or "DisruptionTarget", when
        if self.status.reason in _POD_REASONS:
            return _POD_REASONS[self.status.reason], self.last_seen
        ended = self.main.state.terminated
        deadline = _seconds(self.metadata.deletion_timestamp)
        if deadline and ended and ended.exit_code and ended.reason != "OOMKilled":
            # The timestamp is the end of the grace period, not the time of the request.
            asked = deadline - (self.metadata.deletion_grace_period_seconds or 30)
            if ended.exit_code in (137, 143) or (_seconds(ended.finished_at) or 0) >= asked:
                return "Cancelled", self.last_seen
        return None, 0


def _own_end(period: _Period) -> str:
    if period.finished_at is None:
        return "Running"
    if period.reason == "OOMKilled":
        return "OOMKilled"
    return "Error" if period.exit_code else "Completed"


def _seconds(time: datetime | None) -> float | None:
    return time.timestamp() if time else None
