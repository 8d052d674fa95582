"""The document of `checkpace fit`."""

from typing import Literal

from checkpace._core.documents.base import Document, Record
from checkpace._core.documents.logs import LogInputs, Rows
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import Cause, SizeUnit


class Mtbf(Record):
    """A mean time between interruptions with its 95% interval. No events leave only `low_s`."""

    mtbf_s: float | None
    low_s: float | None = None
    high_s: float | None = None

    @property
    def planning_s(self) -> float:
        """The mean time to plan with. With no events there is only a bound, the cautious end."""
        mtbf_s = self.mtbf_s or self.low_s
        assert mtbf_s
        return mtbf_s


class Rate(Mtbf):
    events: int
    exposure_s: float


class SurvivalPoint(Record):
    age_s: float
    survival: float
    low: float
    high: float


class Weibull(Record):
    shape: float
    shape_low: float
    shape_high: float
    scale_s: float


class Piece(Record):
    """The hazard from this age until the next piece."""

    from_s: float
    events: int
    hazard_per_s: float


class AgeFit(Record):
    """How the hazard depends on an attempt's age, for a job of `size`."""

    best: Literal["constant", "weibull", "piecewise"]
    p_value: float | None
    """Of a constant hazard; None where the incidents are too few for the test."""
    summary: str
    size: float
    from_s: float
    longest_s: float
    kaplan_meier: tuple[SurvivalPoint, ...] = ()
    constant_hazard_per_s: float | None = None
    weibull: Weibull | None = None
    piecewise: tuple[Piece, ...] = ()


class Drift(Record):
    ratio: float
    """The rate from `from_s` on, over the rate before."""
    from_s: float


class Window(Record):
    """Recurring hours with a raised rate. `from_s` counts from midnight, or from Monday's."""

    from_s: float
    length_s: float
    events: int
    expected: float


class Period(Window):
    """One stretch of calendar time. `from_s` is a Unix time, and `expected` counts the events
    that the whole log's rate would give the attempts that ran then."""

    ratio_low: float
    ratio_high: float
    """With `ratio_low`, the 95% interval of `events` over `expected`."""


class CalendarFit(Record):
    """How the events lie in calendar time. A pattern that chance explains is None or false."""

    dispersion: float
    bursts: bool
    drift: Drift | None
    time_of_day: Window | None
    maintenance: Window | None


class BadNode(Record):
    node: str
    incidents: int
    expected: float


class CauseFit(Record):
    events: int
    incidents: int
    largest_incident: int
    widening: float
    """The variance of the event count over a Poisson's, which each interval allows for."""
    size_unit: SizeUnit
    size_exponent: float
    size_exponent_low: float
    size_exponent_high: float
    per_gpu: Rate | None
    per_node: Rate | None
    mtbf: Mtbf | None
    """For the job. After a drift, this and `age` describe the time since then."""
    age: AgeFit | None
    calendar: CalendarFit | None
    bad_nodes: tuple[BadNode, ...]
    periods: tuple[Period, ...] = ()
    """The rate over time. Empty for a segment, and for a log without dates."""


class Reading(Record):
    """One way to read a log that allows several, with the job's mean time under it."""

    assumes: str
    flags: str
    """The flags that choose this reading alone."""
    events: int
    mtbf: Mtbf


class Estimate(Record):
    attempts: int
    causes: dict[Cause, CauseFit]
    mtbf: Mtbf | None
    mtbf_without_crashes: Mtbf | None
    downtime_s: float | None
    downtime_median_s: float | None
    downtime_gaps: int
    gpus_per_node: float | None
    readings: tuple[Reading, ...] = ()
    """Empty unless the log allows several. The first has the most interruptions."""
    findings: tuple[Finding, ...] = ()

    @property
    def events(self) -> int:
        return sum(cause.events for cause in self.causes.values())

    @property
    def incidents(self) -> int:
        return sum(cause.incidents for cause in self.causes.values())


class FitSegment(Estimate):
    labels: dict[str, str]
    gpus: int | None = None
    nodes: int | None = None
    """With `gpus`, the segment's own size, where `--by` names a column of sizes."""


class Fit(Estimate, Document):
    kind: Literal["fit"] = "fit"
    inputs: LogInputs
    rows: Rows
    segments: tuple[FitSegment, ...] = ()
