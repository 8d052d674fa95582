"""What each way of checkpointing would have lost on attempts that really ran."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from checkpace._core.documents.plan import Costs, Replayed
from checkpace._planning.constraints import Constraints
from checkpace._planning.losses import fallback_share, rescued_share, restore_mix
from checkpace._planning.survival import Floats

Indices = NDArray[np.intp]
Schedule = tuple[float, ...]
"""Intervals after a launch, the last repeating. A fixed interval is a schedule of one."""

_CACHED_ROWS = 30_000
_MOST_BLOCKS = 200
_FEWEST_BLOCKS = 5
_RESAMPLES = 2000
_SPREAD = ("total_loss_low", "total_loss_high", "excess_low", "excess_high")


@dataclass(frozen=True)
class _Lives:
    """Lengths in blocks of neighbouring attempts, so that resampling keeps bursts whole."""

    length_s: Floats
    bounds: Indices

    @classmethod
    def of(cls, length_s: Floats, block: Indices, blocks: int) -> "_Lives":
        return cls(length_s, np.searchsorted(block, np.arange(blocks + 1)))

    def sums(self, values: Floats) -> Floats:
        """For each block."""
        filled = self.bounds[:-1] < self.bounds[1:]
        sums = np.zeros(len(filled))
        sums[filled] = np.add.reduceat(values, self.bounds[:-1][filled])
        return sums

    @cached_property
    def parts(self) -> list[tuple[Indices, slice, Indices]]:
        """Runs of blocks that hold attempts: their numbers, their rows and each one's first."""
        filled = np.flatnonzero(np.diff(self.bounds))
        runs = np.array_split(filled, len(self.length_s) // _CACHED_ROWS + 1)
        return [
            (run, slice(firsts[0], self.bounds[run[-1] + 1]), firsts - firsts[0])
            for run in runs
            if len(firsts := self.bounds[run])
        ]


class _Trial:
    """The attempts of one kind under one restore time."""

    def __init__(self, lives: _Lives, restore_s: float, costs: Costs) -> None:
        self.lives = lives
        self.costs = costs
        self.training = np.maximum(lives.length_s - restore_s, 0)
        self.total = lives.sums(self.training)
        self.restoring = lives.sums(lives.length_s) - self.total
        self._exposed = np.maximum(self.training - costs.lag_s, 0)

    def outcome(self, schedule: Schedule) -> tuple[Floats, Floats]:
        """Time spent in saves, of which the last may be cut short, and work in durable
        checkpoints: T floor((u - R - L) / (T + C)) for a fixed interval."""
        save_s = self.costs.save_s
        if len(schedule) > 1:
            saves, _, since, following = self._progress(self.training, schedule)
            saving = self.lives.sums(saves * save_s + np.maximum(since - following, 0))
            return saving, self.lives.sums(self._progress(self._exposed, schedule)[1])
        interval_s, period = schedule[0], schedule[0] + save_s
        sums = np.zeros((3, len(self.total)))
        # In place and in parts that fit the cache, as this runs for each candidate on each attempt.
        for blocks, rows, firsts in self.lives.parts:
            periods = self.training[rows] / period
            saves = np.floor(periods)
            periods -= saves
            np.maximum(periods, interval_s / period, out=periods)
            sums[0, blocks] = np.add.reduceat(periods, firsts)
            sums[1:, blocks] = np.add.reduceat(saves, firsts)
            if self.costs.lag_s:
                np.floor(np.divide(self._exposed[rows], period, out=saves), out=saves)
                sums[2, blocks] = np.add.reduceat(saves, firsts)
        partial = sums[0] * period - np.diff(self.lives.bounds) * interval_s
        return sums[1] * save_s + partial, sums[2] * interval_s

    def newest(self, schedule: Schedule) -> Floats:
        """Work in the last durable checkpoint of each attempt that made one."""
        saves = self._progress(self._exposed, schedule)[0]
        return self.lives.sums(np.r_[0, schedule][np.minimum(saves, len(schedule)).astype(int)])

    def within(self, schedule: Schedule, time_s: float) -> Floats:
        saves, _, since, _ = self._progress(self._exposed, schedule)
        return np.array(((saves > 0) & (since <= time_s)).sum() / max(len(saves), 1))

    def _progress(self, time: Floats, schedule: Schedule) -> tuple[Floats, Floats, Floats, Floats]:
        """The saves finished by then, their work, the time since, and the interval under way."""
        intervals = np.array(schedule)
        work = np.r_[0, np.cumsum(intervals[:-1])]
        ends = work + np.arange(len(work)) * self.costs.save_s
        index = np.searchsorted(ends, time, "right") - 1
        repeats, since = np.divmod(time - ends[index], intervals[index] + self.costs.save_s)
        return index + repeats, work[index] + repeats * schedule[-1], since, intervals[index]


@dataclass(frozen=True)
class Relaunches:
    """Which attempts ended at a time limit. Each saves once more, and then waits."""

    at_limit: NDArray[np.bool_]
    wait_s: float


def _lost_seconds(
    length_s: Floats,
    interrupted: NDArray[np.bool_],
    schedules: Sequence[Schedule],
    costs: Costs,
    relaunches: Relaunches | None,
) -> tuple[Floats, Floats]:
    """Give each schedule's saving, rework and restart in each block, and each block's wall time."""
    blocks = int(min(len(length_s), _MOST_BLOCKS, max(2 * np.sqrt(len(length_s)), 20)))
    block = np.arange(len(length_s)) * blocks // len(length_s)
    cut, whole = (
        _Lives.of(length_s[kind], block[kind], blocks) for kind in (interrupted, ~interrupted)
    )
    restores = {costs.restore_s, *(tier.restore_s for tier in costs.restore_tiers)}
    trials = {r: (_Trial(cut, r, costs), _Trial(whole, r, costs)) for r in restores}
    interruptions = np.diff(cut.bounds)
    extra_saves = interruptions * costs.notice_share * costs.save_s
    waiting = interruptions * (costs.downtime_s or 0.0)
    wall = cut.sums(cut.length_s) + whole.sums(whole.length_s) + waiting + extra_saves
    if relaunches:
        count = np.bincount(block[relaunches.at_limit], minlength=blocks)
        wall += count * relaunches.wait_s
        waiting += count * relaunches.wait_s
        last_saves = np.clip(length_s[relaunches.at_limit] - costs.restore_s, 0, costs.save_s)
        extra_saves += np.bincount(block[relaunches.at_limit], last_saves, blocks)

    def lost(schedule: Schedule) -> Floats:
        parts = np.stack([extra_saves, np.zeros(blocks), waiting])
        usual = trials[costs.restore_s][0]
        for restore_s, share in restore_mix(costs, lambda time_s: usual.within(schedule, time_s)):
            ended, censored = trials[restore_s]
            saving, kept = ended.outcome(schedule)
            rework = (1 - rescued_share(costs)) * (ended.total - saving - kept)
            if costs.load_risk:
                rework += fallback_share(costs) * ended.newest(schedule)
            restoring = ended.restoring + censored.restoring
            parts += share * np.stack([saving + censored.outcome(schedule)[0], rework, restoring])
        return np.asarray(np.maximum(parts, 0))

    if len(length_s) <= _CACHED_ROWS:
        return np.stack([lost(schedule) for schedule in schedules]), wall
    # NumPy lets go of the interpreter's lock, so a long log's candidates can share the cores.
    with ThreadPoolExecutor(2) as workers:
        return np.stack(list(workers.map(lost, schedules))), wall


def replayed_losses(
    length_s: Floats,
    interrupted: NDArray[np.bool_],
    schedules: Sequence[Schedule],
    costs: Costs,
    relaunches: Relaunches | None = None,
) -> Floats:
    """Give a row for each schedule, with its save, rework and restart losses."""
    seconds, wall = _lost_seconds(length_s, interrupted, schedules, costs, relaunches)
    return np.asarray(seconds.sum(axis=2) / wall.sum())


def replay_attempts(
    length_s: Floats,
    interrupted: NDArray[np.bool_],
    schedules: Sequence[Schedule],
    constraints: Constraints,
    relaunches: Relaunches | None = None,
) -> list[Replayed]:
    """Attempts come in order of time. A censored one loses no work."""
    costs = constraints.costs
    seconds, wall = _lost_seconds(length_s, interrupted, schedules, costs, relaunches)
    losses = seconds.sum(axis=2) / wall.sum()
    broken = [{name for t in each for name in constraints.rejected_by(t)} for each in schedules]
    lowest = min(range(len(schedules)), key=lambda i: (bool(broken[i]), losses[i].sum()))
    spreads = _spreads(seconds.sum(axis=1), wall, lowest)
    results = []
    for schedule, parts, spread, rejected_by in zip(
        schedules, losses.tolist(), spreads, broken, strict=True
    ):
        interval_s = schedule[0]
        if len(schedule) > 1 and parts[0]:
            interval_s = max(costs.save_s * (1 - parts[0] - parts[2]) / parts[0], min(schedule))
        results.append(
            Replayed._extending(
                constraints.outcome(interval_s, *parts),
                interval_s=interval_s,
                schedule_s=schedule if len(schedule) > 1 else None,
                rejected_by=sorted(rejected_by),
                **dict(zip(_SPREAD, spread, strict=True)),
            )
        )
    return results


def _spreads(lost: Floats, wall: Floats, lowest: int) -> list[list[float | None]]:
    """The 95% range of each loss, and of its excess over the lowest, by a block bootstrap.

    All candidates share each resample, so the excess is far more certain than the loss.
    """
    blocks = len(wall)
    if blocks < _FEWEST_BLOCKS:
        return [[None] * 4 for _ in lost]
    draws = np.random.default_rng(0).multinomial(blocks, np.full(blocks, 1 / blocks), _RESAMPLES).T
    losses = lost @ draws / np.maximum(wall @ draws, 1e-300)
    excess = losses - losses[lowest]
    ends = np.concatenate([np.quantile(x, [0.025, 0.975], axis=1) for x in (losses, excess)])
    return list(ends.T.tolist())
