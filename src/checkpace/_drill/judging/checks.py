"""Every check of a drill, and a row for each interruption."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from checkpace._core.documents.drill import Check, Curve, DrillInputs, Recovery
from checkpace._core.wording import counted, seconds, span
from checkpace._drill.judging import fallback, losses, notice, parts, resume
from checkpace._drill.judging.outcome import Outcome, check, worst
from checkpace._drill.reference import Reference
from checkpace._drill.trials import Trial
from checkpace._drill.watching.trace import Trace

_MOST_POINTS = 2000


class Judgement:
    def __init__(
        self, inputs: DrillInputs, reference: Reference, trials: Sequence[Trial], grace_s: float
    ) -> None:
        self._reference, self._trials, self._grace_s = reference, trials, grace_s
        self._signal = inputs.notice or ""
        self._unresumed = [each.first for each in trials]
        self.noise = losses.noise([*reference.runs, *self._unresumed], reference.grid)
        self.notices = [
            notice.judge(each, reference, self._signal, grace_s) for each in self._of("notice")
        ]
        self.recoveries = [self._recovery(each) for each in trials if each.second]

    def checks(self) -> Iterator[Check]:
        kills = [each for each in self._of("kill") if each.second] or self._of("kill")
        if kills:
            yield check("resume", self._resume(kills))
        resumed = [each for each in (*kills, *self._of("notice")) if self._went_on(each)]
        compared = list(map(self._losses, resumed))
        if resumed or kills:
            yield check("losses", self._all_losses(compared))
        yield from self._parts(resumed, compared)
        reference = self._reference
        if reference.only_copy and kills and not any(e.in_save for e in self.recoveries):
            detail = (
                f"{reference.only_copy} is overwritten in place, too quickly for a kill to land in "
                "it. One that did would leave no checkpoint. Write a new file, sync it, and "
                "rename it."
            )
            yield check("mid_save", Outcome("inconclusive", detail))
        for each in self._of("damage"):
            followed = self._losses(each) if self._went_on(each) else None
            yield check("damage", fallback.judge(each, reference, followed))
        if self.notices:
            yield check("notice", self._notice())

    def _of(self, kind: str) -> list[Trial]:
        return [each for each in self._trials if each.kind == kind]

    def _went_on(self, trial: Trial) -> bool:
        first = trial.second.steps.first if trial.second else None
        return first is not None and first > self._reference.start

    def _resume(self, kills: Sequence[Trial]) -> Outcome:
        rows = [each for each in self.recoveries if each.kind == "kill"]
        where = (
            "the last finished save"
            if self._reference.sees_saves
            else "a later step than the first"
        )
        lost = [each.lost_steps for each in rows if each.lost_steps is not None]
        most = f" At most {counted(max(lost), 'step')} had to be done again." if lost else ""
        return worst(
            [resume.judge(each, self._reference) for each in kills],
            "kills",
            f"After {counted(len(kills), 'kill')}, {sum(each.in_save for each in rows)} in "
            f"mid-save, it went on from {where}.{most}",
        )

    def _losses(self, trial: Trial) -> Outcome:
        assert trial.second
        resumed = resume.resumed_step(trial, self._reference)
        return losses.judge(trial.second, resumed, self._reference, self._unresumed)

    def _all_losses(self, compared: Sequence[Outcome]) -> Outcome:
        if not compared:
            return Outcome("inconclusive", "No relaunch resumed, so there is nothing to compare.")
        how = "exactly" if not self.noise else f"within the script's own noise of {self.noise:.2g}"
        # A relaunch near the end may have no loss to show, where the others had.
        told = [each for each in compared if each != losses.NONE_FOLLOWED] or compared
        return worst(told, "relaunches", f"The losses that followed match the reference {how}.")

    def _parts(self, resumed: Sequence[Trial], compared: Sequence[Outcome]) -> Iterator[Check]:
        found: dict[str, list[Outcome]] = defaultdict(list)
        for trial, followed in zip(resumed, compared, strict=True):
            exact = followed.verdict == "passed" and not self.noise
            for name, each in parts.judge(trial, self._reference, matched_exactly=exact).items():
                found[name].append(each)
        for name in sorted(found, key=parts.order):
            came_back = f"It came back bit for bit in {counted(len(found[name]), 'restore')}."
            yield check(f"state.{name}", worst(found[name], "restores", came_back))

    def _notice(self) -> Outcome:
        sent = len(self.notices)
        slowest_s = max((each.notice_s or 0 for each in self.recoveries), default=0)
        return worst(
            self.notices,
            "notices",
            f"{sent} of {sent} notices by SIG{self._signal} led to a durable save, "
            f"in at most {seconds(slowest_s)} of the {span(self._grace_s)} allowed.",
        )

    def _recovery(self, trial: Trial) -> Recovery:
        assert trial.second
        reference, first = self._reference, trial.second.steps.first
        resumed = resume.resumed_step(trial, reference)
        # Where few steps are shown, this is what was seen to be done again.
        if resumed is None and first is not None:
            resumed = max((each for each in reference.grid if each < first), default=0)
        lost = None if resumed is None else max(trial.first.steps.last - resumed, 0)
        return Recovery(
            kind=trial.kind,
            in_save=trial.kind == "kill" and resume.was_in_save(trial, reference),
            at_step=trial.at_step,
            saved_step=resume.saved_step(trial, reference),
            first_step=first,
            lost_steps=lost,
            lost_s=None if lost is None else lost * reference.step_s,
            restore_s=resume.restore_s(trial, reference) if self._went_on(trial) else None,
            notice_s=notice.durable_s(trial, reference) if trial.kind == "notice" else None,
            job_ids=tuple(filter(None, (trial.first.job_id, trial.second.job_id))),
            losses=curve(trial.second),
        )


def curve(trace: Trace) -> Curve:
    means = ((step, sum(each) / len(each)) for step, each in sorted(trace.steps.losses.items()))
    points = [each for each in means if math.isfinite(each[1])]
    return tuple(points[:: len(points) // _MOST_POINTS + 1])
