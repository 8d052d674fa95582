"""A review, for the page."""

import re
from collections.abc import Iterator

from checkpace._core.documents.review import Review, ReviewedAttempt, Verdict
from checkpace._core.wording import counted, format_duration, format_number, format_timestamp
from checkpace._report import common
from checkpace._report import review as worded
from checkpace._report.html import review_charts
from checkpace._report.html.parts import Listing, Tile, Tone, View, figures
from checkpace._report.layout import Row

_TONES: dict[Verdict, Tone] = {"holds": "good", "too_early": "unsure", "replan": "bad"}
_LATEST = 30


def of_review(review: Review) -> View:
    # The terminal goes on with the new plan's command, which here is among the details.
    verdict = re.sub(":$", ".", " ".join(worded.verdict(review)))
    sentences = list(worded.headline(review))
    latest = list(map(_row, review.attempts[-_LATEST:]))
    proposal = review.proposal
    return View(
        title="Where the run's time went",
        decision=[verdict, *sentences] if review.replan else [*sentences, verdict],
        tone=_TONES.get(review.verdict),
        tiles=list(_tiles(review)),
        pictures=[review_charts.timeline(review), review_charts.losses(review)],
        details=[
            Listing("The new plan", [proposal.command], code=True) if proposal else None,
            figures("Wall time", list(worded.part_rows(review))),
            figures("Against the plan", list(worded.against_the_plan(review))),
            figures("The latest attempts", latest, ["Job", "Ended"], of=len(review.attempts)),
        ],
        notes=worded.remarks(review),
        method=[
            "Each second from the first launch to the last record is given to one part, so the "
            "shares are totals and not estimates. Rework is training that a restore threw away. "
            "Downtime runs from an attempt's last work to the next launch.",
            "A new plan is asked for when the failure rate or the save cost has moved by more "
            f"than chance and {review.inputs.threshold:.0%} allow, or the job itself has changed.",
        ],
    )


def _tiles(review: Review) -> Iterator[Tile]:
    planned = review.predicted and f"the plan expects {common.percent(review.predicted.goodput)}"
    yield Tile("Goodput", common.percent(review.goodput), planned or "")
    if hours := review.gpu_hours_lost:
        lost = format_number(round(sum(hours.values()), 3))
        yield Tile("GPU-hours lost", lost, f"in {format_duration(review.wall_s)}")
    yield Tile(
        "Interruptions",
        f"{review.interruptions:,}",
        f"in {counted(len(review.attempts), 'attempt')}",
    )


def _row(attempt: ReviewedAttempt) -> Row:
    def step(value: int | None) -> str:
        return "" if value is None else f"{value:,}"

    return {
        "Start": format_timestamp(attempt.start_s),
        "Job": attempt.job_id or "",
        "Ended": attempt.ended,
        "Length": format_duration(attempt.end_s - attempt.start_s),
        "From step": step(attempt.first_step),
        "To step": step(attempt.last_step),
        "Saves": step(attempt.saves),
        "Rework": format_duration(attempt.losses_s["rework"]),
    }
