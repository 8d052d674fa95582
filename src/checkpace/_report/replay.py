"""A replay, for the terminal."""

from collections.abc import Iterator

from checkpace._core.documents.plan import Replay, Replayed
from checkpace._core.wording import counted, format_duration, listing
from checkpace._report import common
from checkpace._report.layout import Notes, Row, notes, page, paragraph, table

_RESTARTS = (
    "A replay pays a restore at every launch in the log, and a plan only after an interruption."
)


def render(replay: Replay) -> str:
    return page(
        paragraph(" ".join(headline(replay))),
        table(candidate_rows(replay), left=[""]),
        table(spread_rows(replay)),
        notes(remarks(replay)),
    )


def _planned(replay: Replay) -> Replayed | None:
    planned_s = replay.planned_interval_s
    return next(
        (c for c in replay.candidates[::-1] if c.schedule_s or c.interval_s == planned_s), None
    )


def _lowest(replay: Replay) -> Replayed:
    return min(replay.candidates, key=lambda each: (bool(each.rejected_by), each.total_loss))


def candidate_rows(replay: Replay) -> list[Row]:
    planned, lowest = _planned(replay), _lowest(replay)
    return [
        common.outcome_row(
            _name(each), each, "plan" if each is planned else "lowest" * (each is lowest)
        )
        for each in replay.candidates
    ]


def spread_rows(replay: Replay) -> list[Row]:
    lowest = _lowest(replay)
    return [
        {
            "Interval": _name(each),
            "Total, 95% range": _range(each),
            "Over the lowest, in points": ""
            if each is lowest
            else f"{100 * (each.excess_low or 0):+.2f} to {100 * (each.excess_high or 0):+.2f}",
        }
        for each in replay.candidates
        if each.total_loss_low is not None
    ]


def remarks(replay: Replay) -> Notes:
    return [
        ("Costs", common.cost_sentences(replay.inputs, replay.downtime_s)),
        ("Restarts", [_RESTARTS] * bool(replay.planned_loss and replay.inputs.restore_s)),
        ("Log", common.row_sentences(replay.rows)),
    ]


def _name(each: Replayed) -> str:
    return "schedule" if each.schedule_s else format_duration(each.interval_s)


def _range(each: Replayed) -> str:
    return f"{each.total_loss_low:.2%} to {each.total_loss_high:.2%}"


def _loss(each: Replayed) -> str:
    return f"{each.total_loss:.2%}" + (f" (95%: {_range(each)})" if each.total_loss_high else "")


def headline(replay: Replay) -> Iterator[str]:
    planned, lowest = _planned(replay), _lowest(replay)
    if planned and replay.planned_loss is not None:
        yield f"The plan would have lost {_loss(planned)}; it expected {replay.planned_loss:.2%}."
    yield (
        f"Over {counted(replay.attempts, 'attempt')} with "
        f"{counted(replay.interruptions, 'interruption')}, "
        f"{'the ' * bool(lowest.schedule_s)}{_name(lowest)} loses least: {_loss(lowest)}."
    )
    if lowest.rejected_by:
        yield "But no candidate is within your limits."
    elif any(each.total_loss < lowest.total_loss for each in replay.candidates):
        yield "Your limits rule out those that lose less."
    tied = [
        _name(each)
        for each in replay.candidates
        if each is not lowest
        and not each.rejected_by
        and each.excess_low is not None
        and each.excess_low <= 0
    ]
    if tied:
        yield f"The log cannot tell it from {listing(tied, word='or')}."
