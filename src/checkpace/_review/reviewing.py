"""From a run's record to its review."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from checkpace._core.documents.fit import Rate
from checkpace._core.documents.logs import LogInputs
from checkpace._core.documents.review import (
    AtRisk,
    PlanCheck,
    Review,
    ReviewedAttempt,
    ReviewInputs,
    Verdict,
)
from checkpace._core.endings import Ending
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.samples import notice_share
from checkpace._core.vocabulary import CAUSES, HOUR, Progress
from checkpace._core.wording import counted
from checkpace._review import advice, checks, compute, costs
from checkpace._review.accounting import LOSSES, Spent, account
from checkpace._review.basis import Basis, find_basis, predicted
from checkpace._review.rate import judge_rate
from checkpace._runlogs.read import read_run
from checkpace._runlogs.repair import missing_finding
from checkpace._runlogs.timeline import Timeline

_GUESSES: tuple[tuple[Ending, str], ...] = (
    ("silent", "ended with no cause, which is taken for hardware"),
    ("signal", "got a signal, which is taken for preemption"),
)


@dataclass(frozen=True)
class Reviewed:
    """With what a new plan needs beyond the document."""

    document: Review
    basis: Basis
    moved: Rate | None


def review_run(inputs: ReviewInputs, progress: Progress | None) -> Reviewed:
    timeline = read_run(inputs, progress)
    basis = _joined(timeline, inputs, progress)
    spent, findings = account(timeline)
    if not (wall_s := sum(each.wall_s for each in spent)):
        raise InputError(f"{timeline.name}: covers no time yet. Try again once the job has run.")
    productive_s = sum(each.productive_s for each in spent)
    losses_s = {loss: sum(each.losses_s[loss] for each in spent) for loss in LOSSES}
    queue_s = sum(each.queue_s for each in spent)
    measured = costs.measure(spent, has_steps=timeline.has_steps)

    since_s = -math.inf if inputs.since_s is None else inputs.since_s
    judged = [e for e in spent[basis.first :] if e.attempt.raw_end_s > since_s] or spent[-1:]
    rate = judge_rate(judged, basis, inputs.threshold, since_s)
    own = [each.attempt for each in judged if each.attempt.recorded] or timeline.attempts
    all_checks = (
        rate.check,
        checks.save_cost(measured.save, basis.pacing.save_s, inputs.threshold),
        checks.topology(own, basis, inputs.gpus),
        checks.checkpoint_format(own),
    )
    verdict = _verdict(all_checks, times_saves=bool(measured.save))

    gpus = compute.gpus_of(spent, inputs.gpus)
    mfu, mfu_overall = compute.mfu(spent, gpus, inputs, timeline)
    largest = max(LOSSES, key=losses_s.__getitem__)
    causes = Counter(each.attempt.cause for each in spent)
    noticed = [each for each in spent if each.attempt.noticed and each.attempt.ended != "finished"]
    findings = [
        *timeline.findings,
        *missing_finding(timeline.attempts),
        *findings,
        *basis.findings,
        *costs.doubts(timeline),
        *advice.beyond_the_plan(spent, measured, basis),
        *_guesses(timeline),
        *compute.above_peak(mfu),
    ]
    document = Review(
        findings=tuple(findings),
        inputs=inputs,
        run=timeline.name,
        source=timeline.source,
        reviewed_at_s=(now_s := time.time()),
        clock_offset_s=round((timeline.now_s - now_s) / 900) * 900,
        goodput=productive_s / wall_s,
        goodput_without_queue=min(productive_s / (wall_s - queue_s or wall_s), 1),
        losses={loss: each / wall_s for loss, each in losses_s.items()},
        wall_s=wall_s,
        productive_s=productive_s,
        losses_s=losses_s,
        queue_s=queue_s,
        gpu_hours_lost={
            loss: sum(each.losses_s[loss] * n for each, n in zip(spent, gpus, strict=True)) / HOUR
            for loss in LOSSES
        }
        if all(gpus)
        else None,
        largest_loss=largest,
        remedy=advice.remedy(
            largest,
            measured,
            rate.moved or rate.evidence.observed,
            basis.pacing.mtbf_s,
            spent,
        ),
        predicted=predicted(basis, measured),
        mfu=mfu,
        mfu_overall=mfu_overall,
        interruptions=sum(causes[cause] for cause in CAUSES),
        causes={cause: causes[cause] for cause in CAUSES},
        notices=notice_share(sum(map(_was_rescued, noticed)), len(noticed)),
        at_risk=_at_risk(spent, timeline),
        costs=measured,
        planned_interval_s=basis.pacing.interval_s,
        planned_mtbf_s=basis.pacing.mtbf_s,
        replan=verdict == "replan",
        verdict=verdict,
        checks=all_checks,
        evidence=rate.evidence,
        attempts=tuple(_attempt(e, n, timeline) for e, n in zip(spent, gpus, strict=True)),
    )
    return Reviewed(document, basis, rate.moved)


def _joined(timeline: Timeline, inputs: ReviewInputs, progress: Progress | None) -> Basis:
    basis = find_basis(timeline, inputs.plan)
    if not inputs.scheduler_log:
        return basis
    # Here, as it needs Polars.
    from checkpace._review.scheduler import join

    log = LogInputs(
        logs=inputs.scheduler_log,
        treat=basis.counting.treat | inputs.treat,
        column={} if timeline.source == "events" else inputs.column,
        date_format=inputs.date_format if timeline.source == "ledger" else None,
    )
    followed = timeline.attempts[basis.first]
    join(timeline, log, progress)
    first = next(at for at, each in enumerate(timeline.attempts) if each is followed)
    return replace(basis, first=first * bool(basis.first))


def _verdict(found: Sequence[PlanCheck], *, times_saves: bool) -> Verdict:
    rate, save = found[0].verdict, found[1].verdict
    if any(each.verdict == "replan" for each in found):
        return "replan"
    return "too_early" if rate == "holds" and save == "too_early" and times_saves else rate


def _was_rescued(spent: Spent) -> bool:
    last = spent.attempt.last_step or 0
    return (
        bool((save := spent.attempt.durable) and save.step >= last) or last <= spent.kept < math.inf
    )


def _at_risk(spent: Sequence[Spent], timeline: Timeline) -> AtRisk:
    last = spent[-1].attempt
    saver = next((each.attempt for each in reversed(spent) if each.attempt.durable), None)
    save = saver and saver.durable
    step = save.step if save and saver is last else last.restored or (save and save.step)
    is_training = last.ended == "running" and len(last.times) > 0
    at_s = None
    if saver and save:
        at_s = float(saver.times[save.mark]) + (save.durable_s or 0) - saver.clock_lost_s
    since_s = max(timeline.now_s - last.raw_end_s, 0) * is_training
    unseen_s = spent[-1].unseen_s + since_s
    steps = max((last.last_step or 0) - (step or 0), 0) + unseen_s // (last.step_s or math.inf)
    is_open = last.ended != "finished"
    return AtRisk(
        work_s=(spent[-1].unsaved_s + since_s) * is_open,
        steps=int(steps * is_open) if timeline.has_steps else None,
        durable_step=int(step) if step and timeline.has_steps else None,
        durable_at_s=at_s,
        seen_at_s=last.raw_end_s,
    )


def _guesses(timeline: Timeline) -> Iterator[Finding]:
    ends = Counter(each.ended for each in timeline.attempts)
    if ends["silent"] or ends["signal"]:
        guesses = [
            f"{counted(ends[end], 'attempt')} {guess}" for end, guess in _GUESSES if ends[end]
        ]
        yield Finding(
            code="causes_assumed",
            message=f"{', and '.join(guesses)}. A cancellation or a time limit looks the same, and "
            "is no interruption. To tell them apart, add sacct's export: --scheduler-log FILE",
        )


def _attempt(spent: Spent, gpus: int, timeline: Timeline) -> ReviewedAttempt:
    attempt = spent.attempt

    def step(value: float | None) -> int | None:
        return int(value) if value is not None and timeline.has_steps else None

    return ReviewedAttempt(
        start_s=spent.start_s,
        end_s=attempt.raw_end_s + attempt.held_s,
        ended=attempt.ended,
        cause=attempt.cause,
        job_id=attempt.job_id,
        gpus=gpus or None,
        first_step=step(attempt.restored),
        last_step=step(attempt.last_step),
        kept_step=step(attempt.last_step and min(spent.kept, attempt.last_step)),
        saves=sum(each.is_durable for each in attempt.saves),
        productive_s=spent.productive_s,
        losses_s=spent.losses_s,
        queue_s=spent.queue_s,
    )
