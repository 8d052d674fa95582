"""Whether to save after this step, and whether to stop. Every rank comes to the same answer."""

import math
from time import perf_counter, time

from checkpace._core.errors import InputError, SaveError
from checkpace._core.findings import LOG, FindingLog
from checkpace._core.ledger import Reason
from checkpace._pacing.agreement import Agreement
from checkpace._pacing.interval import Interval
from checkpace._pacing.notices import SOURCES, Notices
from checkpace._pacing.outage import Outage
from checkpace._pacing.progress import Progress
from checkpace._pacing.rounds import Rounds, Vote
from checkpace._pacing.saves import Saves
from checkpace._pacing.settings import Settings

_LOOK_AGAIN_S = 1
_MEASURE_AGAIN_S = 30
_MEASURE_AT_CALL = 3
"""After two whole steps, which are what the slowdown is measured against."""


class Decider:
    def __init__(
        self,
        settings: Settings,
        agreement: Agreement | None,
        notices: Notices,
        interval: Interval,
        progress: Progress,
        saves: Saves,
        log: FindingLog,
    ) -> None:
        self.step: int | None = None
        """The last one that was asked about."""
        self.should_stop = self.closed = False
        self._settings, self._notices = settings, notices
        self._interval, self._progress, self._saves = interval, progress, saves
        self._rounds = Rounds(agreement) if agreement else None
        self._rank = agreement.rank if agreement else 0
        rpo_s = settings.plan.inputs.rpo_s if settings.plan else None
        self._outage = Outage(settings.pacing.interval_steps, rpo_s, log)
        # Every step reads these two.
        self._seen, self._durations = notices.seen, progress.durations
        left_s = math.inf if settings.deadline_s is None else settings.deadline_s - time()
        self._deadline, self._spare_s = perf_counter() + left_s, left_s / 10
        self._answer = self._measured = False
        self._calls, self._agreed_interval_s = 0, 0.0
        self._reason: Reason = "asked"
        self.begin(None)

    def begin(self, step: int | None) -> None:
        """Training starts now, from this step if it is known."""
        self._launched = self._last = self._saves.counted_from = perf_counter()
        # The next time, call and step at which there may be something to decide.
        self._wake, self._wake_call, self._due_step = -math.inf, math.inf, math.inf
        self._decided_step, self._first_step = step, step or 0
        self._saves.durable_from = self._launched

    def has_standing_notice(self, step: int) -> bool:
        """Tell, on every rank together and before the first step, whether to stop at once."""
        self._notices.wait_for_first_answers()
        vote = self._vote(perf_counter(), ahead=0)
        agreed = self._rounds.agree_now(vote) if self._rounds else vote
        if agreed.notice:
            source = self._heed(step, agreed)
            if self._rank == 0:
                remedy = f" To train, remove {self._settings.stop_file}."
                LOG.warning(
                    "checkpace: notice from %s at launch: stopping before any step.%s",
                    source,
                    remedy if source == "stop_file" else "",
                )
        return self.should_stop

    @property
    def interval_s(self) -> float | None:
        if self._rank:
            return self._agreed_interval_s or None
        return self._interval.next_s(self._saves.counted_from - self._launched)

    def should_save(self, step: int) -> bool:
        # A counter in a tensor is the same object at every step.
        if (step := int(step)) == self.step:
            return self._answer
        now = perf_counter()
        self._durations.append(now - self._last)
        self._last, self.step = now, step
        self._calls = calls = self._calls + 1
        if (
            now < self._wake
            and calls < self._wake_call
            and step < self._due_step
            and not self._seen
        ):
            return False
        self._answer = False
        self._answer = self._decide(step, now)
        return self._answer

    def reason_for(self, step: int) -> Reason:
        """Of a save that is about to begin."""
        self._check_open()
        return self._reason if self._answer and step == self.step else "asked"

    def saved(self, blocked_s: float) -> None:
        self.leave_out(blocked_s)
        self._wake = -math.inf

    def leave_out(self, took_s: float) -> None:
        """Time that is no part of the step under way."""
        self._last += took_s

    def close(self) -> None:
        self.closed, self._wake = True, -math.inf

    def _check_open(self) -> None:
        if self.closed:
            raise InputError("This Pacer is closed. Make a new one.")

    def _decide(self, step: int, now: float) -> bool:
        self._check_open()
        self._observe(step, now)
        rounds = self._rounds
        agreed = rounds.read(self._calls) if rounds else self._vote(now, ahead=0)
        reason = self._act_on(step, agreed) if agreed else None
        if every := self._settings.pacing.interval_steps:
            before = step - 1 if self._decided_step is None else self._decided_step
            reason = reason or ("interval" if step // every > before // every else None)
            self._decided_step, self._due_step = step, (step // every + 1) * every
        if reason:
            self._reason, self._measured = reason, True
            self._outage.retry_at, self._progress.loss_turned = math.inf, False
            self._saves.expect(step, now)
        if rounds and self._calls >= rounds.next_call:
            rounds.start(self._calls, step, self._vote(now, ahead=1))
        self._wake_call = rounds.next_call if rounds else math.inf
        self._wake = -math.inf if reason else self._next_wake(now)
        return bool(reason)

    def _observe(self, step: int, now: float) -> None:
        if self._calls == 1:
            # It holds the start-up.
            self._durations.clear()
        elif self._durations:
            self._progress.longest_s = max(self._progress.longest_s, self._durations[-1])
        self._saves.step_ended()
        self._progress.note(step, now)

    def _vote(self, now: float, ahead: int) -> Vote:
        """`ahead` is the number of steps until it is acted on."""
        step_s = self._progress.step_s or 0
        if now >= self._stop_by(step_s):
            self._notices.notify(self._settings.deadline_source)
        seen = dict(self._seen)
        # Only rank 0 keeps the time, and has the ledger's memory.
        due = self._rank == 0 and now + ahead * step_s >= self._due_at(step_s)
        return Vote(
            due=due,
            notice=max((SOURCES.index(source) + 1 for source in seen), default=0),
            waited_s=now - min(seen.values(), default=now),
            failed=self._saves.any_failed,
            fatal=self._saves.fatal_error is not None,
            overdue=self._rank == 0 and self._is_overdue(now),
            step_s=step_s,
            interval_s=0 if self._rank else self.interval_s or 0,
        )

    def _act_on(self, step: int, agreed: Vote) -> Reason | None:
        self._agreed_interval_s = agreed.interval_s
        if agreed.failed:
            self._answer_a_failure(agreed)
        if agreed.notice and not self.should_stop:
            source = self._heed(step, agreed)
            if self._rank == 0:
                LOG.warning("checkpace: notice from %s: saving step %s to stop.", source, step)
            return "notice"
        if agreed.due:
            return "measure" if self._must_measure() else "interval"
        return None

    def _heed(self, step: int, agreed: Vote) -> str:
        """Act on an agreed notice, and return its source."""
        source, waited_s = SOURCES[int(agreed.notice) - 1], max(agreed.waited_s, 0)
        waited_s += agreed.step_s if self._rounds else 0
        self.should_stop = True
        self._saves.note_notice(step, source, waited_s)
        return source

    def _answer_a_failure(self, agreed: Vote) -> None:
        """Raise a save's error on every rank, or else have the save tried again."""
        saves = self._saves
        if saves.retried:
            # The ranks share each save, and this one may not have heard of its end yet.
            saves.settle()
        error = saves.take_error()
        if agreed.fatal:
            raise error or SaveError("A save failed on another rank. See its log.")
        # A notice's save is the next try, and the last.
        if agreed.overdue and not agreed.notice:
            raise self._outage.given_up(error, saves.durable_step) from error
        if error and self._rank == 0:
            every, step_s = self._settings.pacing.interval_steps, self._progress.step_s
            interval_s = every * step_s if every and step_s else self.interval_s
            self._outage.try_again(error, perf_counter(), interval_s)

    def _is_overdue(self, now: float) -> bool:
        steps = (self.step or 0) - max(self._saves.durable_step or 0, self._first_step)
        return self._outage.is_too_long(steps, now - self._saves.durable_from, self.interval_s)

    def _must_measure(self) -> bool:
        needed = self._settings.pacing.mtbf_s or self._settings.deadline_s
        begun = self._interval.knows_cost or self._measured or self._saves.is_costing
        return bool(needed) and not begun

    def _due_at(self, step_s: float) -> float:
        """One save is in flight at a time."""
        if self._saves.is_costing:
            return math.inf
        if self._must_measure() and self._calls >= _MEASURE_AT_CALL:
            return -math.inf
        if self._progress.loss_turned and self._saves.retried:
            # A save looks at the weights, and so tells a divergence from one bad batch.
            return -math.inf
        if self._outage.retry_at < math.inf:
            return self._outage.retry_at
        start = self._saves.counted_from
        if (interval_s := self.interval_s) is None:
            # A first save that failed has measured nothing.
            unmeasured = self._measured and self._settings.pacing.mtbf_s
            return start + _MEASURE_AGAIN_S if unmeasured else math.inf
        # A save waits for a step to end, which must not carry it past the recovery point.
        return start + min(interval_s, self._interval.longest_s - self._delay(step_s))

    def _delay(self, step_s: float) -> float:
        return step_s * (self._rounds.every + 1 if self._rounds else 1)

    def _stop_by(self, step_s: float) -> float:
        """The last moment to give notice, for a save to be durable before the deadline."""
        pending = self._saves.ages_s(self._last)
        slowest_s = max([self._interval.slowest_s, *pending])
        stall_s = min(self._progress.longest_s, self._spare_s)
        margin_s = min(self._spare_s, 30) + (1.5 + bool(pending)) * slowest_s
        return self._deadline - self._delay(step_s) - stall_s - margin_s

    def _next_wake(self, now: float) -> float:
        if self._saves.is_costing or self._progress.drill or self._calls < _MEASURE_AT_CALL:
            return -math.inf
        if self._rounds:
            return now + _LOOK_AGAIN_S
        step_s = self._progress.step_s or 0
        return min(now + _LOOK_AGAIN_S, self._due_at(step_s), self._stop_by(step_s))
