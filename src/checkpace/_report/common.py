"""The parts that several views share."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from checkpace._core.documents.fit import FitSegment, Mtbf
from checkpace._core.documents.logs import Rows
from checkpace._core.documents.plan import Costs, Outcome, PlanSegment
from checkpace._core.wording import counted, format_bytes, format_duration, format_number, listing
from checkpace._report.layout import Row, table

Segment = TypeVar("Segment", FitSegment, PlanSegment)
_MOST_SEGMENTS = 50
_ABOUT_SEGMENTS = (
    "A segment with few events is assumed to fail in proportion to size, so it can look worse than "
    "the whole log. Follow it only where its 95% interval leaves out the whole log's mean time."
)


def percent(share: float, digits: int = 1) -> str:
    """With more digits where fewer would show 0% or 100%."""
    while digits < 4 and 0 < min(share, 1 - share) < 0.5 * 10 ** -(digits + 2):
        digits += 1
    return f"{share:.{digits}%}"


def tolerance(share: float) -> str:
    return f"{share * 100:g} point{'s' * (share != 0.01)}"


def points(share: float) -> str:
    return f"{share * 100:.2f} points"


def mean_time(mtbf: Mtbf | None) -> str:
    if mtbf and mtbf.mtbf_s:
        return format_duration(mtbf.mtbf_s)
    return f"over {format_duration(mtbf.low_s)}" if mtbf and mtbf.low_s else "unknown"


def mean_time_range(mtbf: Mtbf | None) -> str:
    return (
        f"{format_duration(mtbf.low_s)} to {format_duration(mtbf.high_s)}"
        if mtbf and mtbf.low_s and mtbf.high_s
        else ""
    )


def rate_sentence(mtbf: Mtbf) -> str:
    if not mtbf.mtbf_s:
        return (
            f"at most one interruption every {format_duration(mtbf.low_s or 0)} (the log only "
            "bounds it)"
        )
    ends = mean_time_range(mtbf)
    return f"one interruption every {format_duration(mtbf.mtbf_s)}" + (
        f" (95%: {ends})" if ends else ""
    )


def outcome_row(name: str, outcome: Outcome, note: str) -> dict[str, str]:
    return {
        "Interval": name,
        "Save": f"{outcome.save_loss:.2%}",
        "Rework": f"{outcome.rework_loss:.2%}",
        "Restart": f"{outcome.restart_loss:.2%}",
        "Total": f"{outcome.total_loss:.2%}",
        "Saves/d": format_number(outcome.saves_per_day),
        "Bytes/d": format_bytes(outcome.bytes_per_day) if outcome.bytes_per_day else "",
        "Held": format_bytes(outcome.bytes_retained) if outcome.bytes_retained else "",
        "": f"no: {outcome.rejected_by[0]}" if outcome.rejected_by else note,
    }


def cost_sentences(costs: Costs, downtime_s: float | None) -> Iterator[str]:
    parts = [f"Save {format_duration(costs.save_s)}"]
    parts += [f"lag {format_duration(costs.lag_s)}"] * bool(costs.lag_s)
    parts += [f"restore {format_duration(costs.restore_s)}"] * bool(costs.restore_s)
    if downtime_s:
        parts.append(
            f"downtime {format_duration(downtime_s)}"
            + " (from the log)" * (costs.downtime_s is None)
        )
    yield f"{', '.join(parts)}."
    if (found := costs.costs) and found.used:
        scaled = f", scaled {format_number(found.scale)} times by bytes" * (found.scale != 1)
        count = counted(found.saves, "save") if found.saves else counted(found.runs, "run")
        yield f"From {found.file}: {found.source}{f', {count}' * bool(found.runs)}{scaled}."
        if "save_s" in found.used and found.save_high_s:
            ends = (
                f"{format_duration(found.save_low_s or 0)} to {format_duration(found.save_high_s)}"
            )
            if found.saves:
                yield f"Their median is {ends} (95%)."
            elif found.runs > 1:
                yield f"Their saves range from {ends}."
    for tier in costs.restore_tiers:
        which = (
            f"Checkpoints up to {format_duration(tier.up_to_age_s)} old" if tier.up_to_age_s else ""
        )
        which = which or f"{tier.share or 0:.0%} of checkpoints"
        yield f"{which} restore in {format_duration(tier.restore_s)}."
    missing = ["--restore"] * (not costs.restore_s)
    missing += ["--downtime"] * (costs.downtime_s is None and not downtime_s)
    if missing:
        yield f"Without {listing(missing)}, goodput is overstated."


def row_sentences(rows: Rows) -> Iterator[str]:
    sources = rows.sources
    where = sources[0].name if len(sources) == 1 else counted(len(sources), "file")
    yield f"Used {rows.used:,} of {counted(rows.read, 'row')} in {where}."
    if rows.left_out:
        reasons = (f"{count:,} ({reason})" for reason, count in rows.left_out.items())
        yield f"Left out: {', '.join(reasons)}."
    # sacct's columns are beyond doubt; anyone else's are worth a look.
    if sources[0].format in ("table", "json", "parquet", "node-faults"):
        shown = (
            "state",
            "duration",
            "start",
            "end",
            "gpus",
            "nodes",
            "node",
            "time",
            "repair",
            "kind",
        )
        renamed = [
            f"{f}={name}" for f, name in sources[0].columns.items() if f in shown and f != name
        ]
        if renamed:
            yield f"Columns: {', '.join(renamed)}."


def about_segments(segments: Sequence[FitSegment | PlanSegment]) -> str:
    if any(segment.gpus or segment.nodes for segment in segments):
        return "Each row is for a job of that row's own size."
    return _ABOUT_SEGMENTS if segments else ""


def segment_name(segment: FitSegment | PlanSegment) -> str:
    return ", ".join(value or "(empty)" for value in segment.labels.values())


def shortened(text: str, most: int = 24) -> str:
    """Both ends, as names often differ only at one."""
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[1 - most // 2 :]}"


def segment_table(row: Callable[[Segment], Row], segments: Sequence[Segment]) -> str:
    shown = segments[:_MOST_SEGMENTS]
    rows = [{"Segment": shortened(segment_name(each))} | row(each) for each in shown]
    more = len(segments) - len(shown)
    return table(rows, left=["Segment", ""]) + (
        f"\n... and {more:,} more, which --json lists." if more else ""
    )
