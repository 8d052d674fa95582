"""Writes a review in Prometheus' text format."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

from checkpace._core.documents.review import Review
from checkpace._core.errors import InputError
from checkpace._report.layout import printable


def write_metrics(review: Review, path: str) -> None:
    """Write the review's metrics to a file, for node_exporter's textfile collector."""
    gauges = _RunGauges(printable(review.run))
    _add_totals(gauges, review)
    _add_state(gauges, review)
    try:
        write_to_textfile(path, gauges.registry)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Choose another file.") from None


class _RunGauges:
    """Collects one run's metrics, and leaves out those whose value is not known.

    None of them is a counter, as a restore from an older checkpoint turns productive time into
    rework, and so a total can fall.
    """

    def __init__(self, run: str) -> None:
        self.registry = CollectorRegistry()
        self._run = run

    def add(self, name: str, meaning: str, value: float | None) -> None:
        if value is not None:
            self._gauge(name, meaning, ["run"]).labels(self._run).set(value)

    def add_by(
        self, label: str, name: str, meaning: str, values: Iterable[tuple[str, float | None]]
    ) -> None:
        """Add a metric that has a value for each value of `label`."""
        known = [(key, value) for key, value in values if value is not None]
        if known:
            gauge = self._gauge(name, meaning, ["run", label])
            for key, value in known:
                gauge.labels(self._run, key).set(value)

    def _gauge(self, name: str, meaning: str, labels: list[str]) -> Gauge:
        return Gauge(name, meaning, labels, namespace="checkpace", registry=self.registry)


def _add_totals(gauges: _RunGauges, review: Review) -> None:
    gauges.add("goodput_ratio", "Productive time over wall time.", review.goodput)
    gauges.add(
        "goodput_without_queue_ratio",
        "The same, without the time in the queue.",
        review.goodput_without_queue,
    )
    gauges.add(
        "predicted_goodput_ratio",
        "The goodput that the plan expects.",
        review.predicted.goodput if review.predicted else None,
    )
    gauges.add("mfu_ratio", "Model FLOPs utilization in productive time.", review.mfu)
    parts = [("productive", review.productive_s), *review.losses_s.items()]
    gauges.add_by("part", "time_seconds", "Wall time so far, by part.", parts)
    gauges.add_by(
        "cause", "interruptions", "Interruptions so far, by cause.", review.causes.items()
    )


def _add_state(gauges: _RunGauges, review: Review) -> None:
    risk, costs = review.at_risk, review.costs
    gauges.add("work_at_risk_seconds", "Training since the last durable save.", risk.work_s)
    gauges.add(
        "last_durable_timestamp_seconds",
        "When the last save became durable, or when the run began if none has.",
        (risk.durable_at_s or review.attempts[0].start_s) - review.clock_offset_s,
    )
    gauges.add(
        "interval_seconds",
        "The planned interval, or the observed one if there is no plan.",
        review.planned_interval_s or (costs.interval.median_s if costs.interval else None),
    )
    gauges.add(
        "save_seconds",
        "The median cost of recent saves.",
        costs.save.median_s if costs.save else None,
    )
    ratios = [(check.name, check.ratio) for check in review.checks]
    gauges.add_by("check", "drift_ratio", "What was observed, over what was planned.", ratios)
    replans = [(check.name, check.verdict == "replan") for check in review.checks]
    gauges.add_by("check", "replan", "1 if this check asks for a new plan.", replans)
    gauges.add("finished", "1 if the run has finished.", review.attempts[-1].ended == "finished")
    gauges.add("review_timestamp_seconds", "When this review was made.", review.reviewed_at_s)
