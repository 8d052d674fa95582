"""The document of `checkpace fit`."""

from typing import Literal

from checkpace._core.documents.base import Document, Record
from checkpace._core.documents.logs import LogInputs, Rows
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import Cause, SizeUnit


class Mtbf(Record):
    """Gives an MTBF with its 95% interval. With no events, only `low_s` is known."""

    mtbf_s: float | None
    low_s: float | None = None
    high_s: float | None = None

    @property
    def planning_s(self) -> float:
        """Return the mean time to plan with. With no events, that is its cautious lower bound."""
        mtbf_s = self.mtbf_s or self.low_s
        assert mtbf_s
        return mtbf_s


class Rate(Mtbf):
    """Gives a mean time with the events and the exposure that it comes from."""

    events: int
    exposure_s: float


class SurvivalPoint(Record):
    """Gives the share of attempts that reach this age, with its 95% interval."""

    age_s: float
    survival: float
    low: float
    high: float


class Weibull(Record):
    """Gives a fitted Weibull distribution. A shape under 1 means that the hazard falls with age."""

    shape: float
    shape_low: float
    shape_high: float
    scale_s: float


class Piece(Record):
    """Gives the hazard from this age until the next piece."""

    from_s: float
    events: int
    hazard_per_s: float


class AgeFit(Record):
    """Says how the hazard depends on an attempt's age, for a job of `size`."""

    best: Literal["constant", "weibull", "piecewise"]
    p_value: float | None
    """The p-value of a constant hazard. It is None where the incidents are too few for the test."""
    summary: str
    size: float
    from_s: float
    longest_s: float
    kaplan_meier: tuple[SurvivalPoint, ...] = ()
    constant_hazard_per_s: float | None = None
    weibull: Weibull | None = None
    piecewise: tuple[Piece, ...] = ()


class Drift(Record):
    """Describes a lasting change of the failure rate."""

    ratio: float
    """The rate from `from_s` on, divided by the rate before."""
    from_s: float


class Window(Record):
    """Describes recurring hours with a raised rate. `from_s` counts from midnight, or Monday's."""

    from_s: float
    length_s: float
    events: int
    expected: float


class Period(Window):
    """Describes one stretch of calendar time, which begins at the Unix time `from_s`. `expected`
    counts the events that the whole log's rate would give the attempts that ran then."""

    ratio_low: float
    ratio_high: float
    """With `ratio_low`, it bounds the 95% interval of `events` divided by `expected`."""


class CalendarFit(Record):
    """Says how the events lie in calendar time. A pattern that chance explains is None or false."""

    dispersion: float
    bursts: bool
    drift: Drift | None
    time_of_day: Window | None
    maintenance: Window | None


class BadNode(Record):
    """Names a node with more incidents than chance explains."""

    node: str
    incidents: int
    expected: float


class CauseFit(Record):
    """Holds everything that was fitted for one cause of interruptions."""

    events: int
    incidents: int
    largest_incident: int
    widening: float
    """The event count's variance divided by a Poisson count's. Each interval allows for it."""
    size_unit: SizeUnit
    size_exponent: float
    size_exponent_low: float
    size_exponent_high: float
    per_gpu: Rate | None
    per_node: Rate | None
    mtbf: Mtbf | None
    """The job's mean time. After a drift, this and `age` describe the time since then."""
    age: AgeFit | None
    calendar: CalendarFit | None
    bad_nodes: tuple[BadNode, ...]
    periods: tuple[Period, ...] = ()
    """The rate over time. It is empty for a segment, and for a log without dates."""


class Reading(Record):
    """Gives one way to read a log that allows several, with the job's mean time under it."""

    assumes: str
    flags: str
    """The flags that choose this reading alone."""
    events: int
    mtbf: Mtbf


class Estimate(Record):
    """Gives the failure rates and the downtime of a set of attempts."""

    attempts: int
    causes: dict[Cause, CauseFit]
    mtbf: Mtbf | None
    mtbf_without_crashes: Mtbf | None
    downtime_s: float | None
    downtime_median_s: float | None
    downtime_gaps: int
    gpus_per_node: float | None
    readings: tuple[Reading, ...] = ()
    """It is empty unless the log allows several. The first has the most interruptions."""
    findings: tuple[Finding, ...] = ()

    @property
    def events(self) -> int:
        return sum(cause.events for cause in self.causes.values())

    @property
    def incidents(self) -> int:
        return sum(cause.incidents for cause in self.causes.values())


class FitSegment(Estimate):
    """Holds the estimate for one value of `--by`."""

    labels: dict[str, str]
    gpus: int | None = None
    nodes: int | None = None
    """It, or `gpus`, is the segment's own size, where `--by` names a column of sizes."""


class Fit(Estimate, Document):
    """Says how often a log's jobs are interrupted, and what that means for a job of a given
    size."""

    kind: Literal["fit"] = "fit"
    inputs: LogInputs
    rows: Rows
    segments: tuple[FitSegment, ...] = ()
