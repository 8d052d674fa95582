"""What is being fitted: some attempts, and the job to predict from them."""

import math
from functools import cached_property

import numpy as np
import polars as pl

from checkpace._core.documents.logs import LogInputs
from checkpace._core.errors import InputError
from checkpace._core.vocabulary import Cause, SizeUnit
from checkpace._failures.events import Events, interrupted
from checkpace._failures.sample import Floats, Indices, Sample
from checkpace._failures.size import log_likelihood
from checkpace._schedulers.history import History

_SHARED_NODE_TIME = 0.05
_CLEAR_EVIDENCE = 2.0


class Subject:
    def __init__(self, history: History, inputs: LogInputs) -> None:
        self.history = history
        self.attempts = attempts = history.attempts
        self.inputs = inputs
        self.fleet = history.fleet
        self.samples: dict[SizeUnit, Sample] = {}
        units: tuple[SizeUnit, ...] = ("gpus", "nodes")
        for unit in units:
            if (attempts[unit].to_numpy() > 0).any():
                self.samples[unit] = Sample(attempts, unit)

    @property
    def burn_in_s(self) -> float:
        """A node has no start-up errors."""
        return 0.0 if self.fleet else self.inputs.burn_in_s

    @cached_property
    def start(self) -> Floats:
        return self.attempts["start"].to_numpy()

    @cached_property
    def crashes(self) -> Indices:
        """The rows of the crashes that count."""
        return np.flatnonzero(interrupted(self.attempts, "crash", self.burn_in_s))

    @cached_property
    def gpus_per_node(self) -> float | None:
        if self.inputs.gpus_per_node:
            return float(self.inputs.gpus_per_node)
        each = self.attempts["gpus"] / self.attempts["nodes"]
        most = each.filter(each.is_finite()).max()
        return float(math.ceil(most)) if isinstance(most, float) and most else None

    @cached_property
    def unit(self) -> SizeUnit:
        """The job's unit, or else GPUs unless most of the log's time had none."""
        if self.inputs.job:
            return self.inputs.job[1]
        time = {unit: sample.total_past(0).sum() for unit, sample in self.samples.items()}
        return "gpus" if 2 * time.get("gpus", -1) >= time.get("nodes", 0) else "nodes"

    def since(self, time_s: float) -> "Subject":
        return Subject(self.history.since(time_s), self.inputs)

    def sample_like(self, other: Sample) -> Sample:
        """Size these attempts as `other`, which holds them and more, is sized."""
        if other.unit == "nodes" and self.unit == "gpus" and not self.fleet:
            return self._on_gpu_nodes()
        return Sample(self.attempts, other.unit)

    def _on_gpu_nodes(self) -> Sample:
        nodes = pl.when(pl.col("gpus") > 0).then("nodes").otherwise(0)
        return Sample(self.attempts.with_columns(nodes=nodes), "nodes")

    def basis(self, cause: Cause, events: Events) -> tuple[Sample, float | None] | None:
        """The sample on which a cause is fitted, and the job's size in its unit."""
        if self.unit not in self.samples:
            return None
        job = self.inputs.job[0] if self.inputs.job else None
        if self.unit == "gpus" and self.gpus_per_node:
            nodes = math.ceil(job / self.gpus_per_node) if job else None
            if self.fleet:
                return self.samples["nodes"], nodes
            if cause == "hardware" and (by_node := self._by_shared_nodes(events)):
                return by_node, nodes
        return self.samples[self.unit], job

    def _by_shared_nodes(self, events: Events) -> Sample | None:
        """A node's fault ends all its jobs, however few GPUs each holds. So where jobs share
        nodes, size is in nodes, unless the events clearly follow the GPUs."""
        gpus, nodes = (self.attempts[unit].to_numpy() for unit in ("gpus", "nodes"))
        sharing = (gpus > 0) & (gpus < nodes * (self.gpus_per_node or 0))
        if not sharing.any() or np.isnan(gpus + nodes).any():
            return None
        by_gpu = self.samples["gpus"]
        on_gpus = nodes * (gpus > 0)
        node_time = by_gpu.exit * on_gpus
        if node_time.sum(where=sharing) <= _SHARED_NODE_TIME * node_time.sum():
            return None
        by_node = self._on_gpu_nodes()
        of_gpus, of_nodes = (
            log_likelihood(each.sizes, each.count(events.rows), each.total_past(0), np.ones(1))[0]
            for each in (by_gpu, by_node)
        )
        return None if of_gpus > of_nodes + _CLEAR_EVIDENCE * events.dispersion else by_node

    def require_job_size(self) -> None:
        if not self.inputs.job or self.unit in self.samples:
            return
        have, other = ("GPU", "nodes") if self.unit == "gpus" else ("node", "gpus")
        cut = any("tres" in each.columns for each in self.history.rows.sources)
        raise InputError(
            f"--{self.unit} needs attempts with a {have} count, and the log has none. Use "
            f"--{other} N, or --gpus-per-node N if it has only the other count, or --column "
            f"{self.unit}=COLUMN." + " sacct cuts AllocTRES short unless it is run with -P." * cut
        )
