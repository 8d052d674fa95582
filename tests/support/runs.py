"""A training run, played step by step, and the records that it would leave.

It keeps its own books, and shares no code with the product.
"""

import json
from bisect import insort
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

START = 1_767_225_600.0
HOUR, DAY = 3600, 86400
HEARTBEAT = 30


@dataclass(frozen=True)
class Life:
    """`end` is killed, notice, crash or finished."""

    seconds: float
    end: str = "killed"
    ranks: int = 8
    format: str = "checkpace 1"
    blocked: float | None = None


@dataclass(frozen=True)
class Job:
    step: float = 10
    every: int = 180
    blocked: float = 20
    slowdown: float = 0
    lag: float = 0
    restore: float = 200
    downtime: float = 600
    pacing: dict = field(default_factory=dict)


@dataclass
class Played:
    """Each attempt's events are (time, what, step, seconds blocked)."""

    job: Job
    lives: list
    attempts: list = field(default_factory=list)
    spent: Counter = field(default_factory=Counter)

    @property
    def wall(self):
        return self.attempts[-1][-1][0] - self.attempts[0][0][0]


def play(lives, job=Job(), start=START):
    played, clock, durable = Played(job, lives), start, 0
    for life in lives:
        events, durable = _attempt(job, life, clock, durable, played.spent)
        played.attempts.append(events)
        clock = events[-1][0] + job.downtime
    played.spent["downtime"] = job.downtime * (len(lives) - 1)
    return played


def _attempt(job, life, clock, step, spent):
    blocked = job.blocked if life.blocked is None else life.blocked
    end, first, durable, writing = clock + life.seconds, step, step, None
    events = [(clock, "launch", step, 0)]
    spent["restore"] += min(job.restore, life.seconds)
    if (clock := clock + job.restore) > end:
        return [*events, (end, life.end, step, 0)], step
    events.append((clock, "restored", step, 0))
    while clock + job.step <= end:
        slowed = job.slowdown if writing and writing[0] == step else 0
        clock, step = clock + job.step + slowed, step + 1
        spent["save_slowdown"] += slowed
        if writing and writing[1] <= clock:
            durable = writing[0]
            events += [(writing[1], "saved", durable, blocked), (clock, "cost", durable, blocked)]
            writing = None
        events.append((clock, "step", step, 0))
        if step % job.every == 0 and clock + blocked + job.step + job.slowdown <= end:
            events += [(clock, "saving", step, 0), (clock + blocked, "staged", step, blocked)]
            clock, writing = clock + blocked, (step, clock + blocked + job.lag)
            spent["save_blocked"] += blocked
    if life.end in ("notice", "finished"):
        if life.end == "notice":
            events.append((clock, "notice", step, 0))
        events += [(clock, "saving", step, 0), (clock + blocked, "staged", step, blocked)]
        if writing:
            # A Run lets the write in flight finish before it leaves.
            insort(events, (writing[1], "saved", writing[0], blocked), key=lambda event: event[0])
        clock, durable = clock + blocked + job.lag, step
        events.append((clock, "saved", step, blocked))
        spent["save_blocked"] += blocked + job.lag
    spent["productive"] += (durable - first) * job.step
    spent["rework"] += (step - durable) * job.step
    return [*events, (clock, life.end if life.end != "notice" else "left", step, 0)], durable


def stamp(time, form="%Y-%m-%d %H:%M:%S"):
    return datetime.fromtimestamp(time, UTC).strftime(form)


def ledger(played, folder, first=0):
    """As docs/ledger.md describes it, in segments of about 4 MiB."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, (life, events) in enumerate(zip(played.lives, played.attempts, strict=True), first):
        lines = list(_ledger_lines(played.job, life, events, number))
        name = f"{stamp(events[0][0], '%Y%m%dT%H%M%S%f')}-{number:08x}-r0"
        for segment, at in enumerate(range(0, len(lines), 40_000)):
            head = _line(json.loads(lines[at])["time_s"], "ledger", version=1, rank=0)
            text = "".join([head, *lines[at : at + 40_000]])
            Path(folder, f"{name}-{segment:06}.jsonl").write_text(text)
    return folder


def _line(time, kind, **keys):
    return json.dumps({"type": kind, "time_s": time, **keys}, separators=(",", ":")) + "\n"


def _ledger_lines(job, life, events, number):
    beat, size = 0, 10**9
    for time, what, step, blocked in events:
        if what == "launch":
            facts = {"written_by": "checkpace 0", "host": "a", "deadline_s": None, "job_id": "77"}
            facts |= {"world_size": life.ranks, "format": life.format, "pacing": job.pacing}
            yield _line(time, what, restart_count=str(number), process_start_s=time, **facts)
        elif what == "restored":
            yield _line(time, "restore", step=step or None, load_s=1.0)
        elif what in ("finished", "left", "crash") or (what == "step" and time - beat >= HEARTBEAT):
            beat = time
            yield (
                f'{{"type":"heartbeat","time_s":{time},"step":{step},"step_s":{job.step},'
                '"metrics":{"loss":2.71828}}\n'
            )
        elif what == "saving":
            yield _line(time, what, step=step, reason="interval")
        elif what == "saved":
            rest = {"bytes": size, "retries": 0, "throttled": 0, "since_notice_s": None}
            durable = blocked + job.lag
            yield _line(time, what, step=step, blocked_s=blocked, durable_s=durable, **rest)
        elif what == "cost":
            rest = {"blocked_s": blocked, "lag_s": job.lag, "bytes": size, "interval_s": None}
            yield _line(time, what, step=step, added_s=blocked + job.slowdown, **rest)
        elif what == "notice":
            yield _line(time, what, step=step, source="SIGTERM", waited_s=0)
        if how := {"finished": "finished", "left": "notice", "crash": "failed"}.get(what):
            yield _line(time, "end", step=step, how=how)


def table(played, steps=True):
    names = {"killed": "interruption", "left": "preempted", "crash": "crash", "finished": "end"}
    rows = ["time,event,step" if steps else "time,event"]
    for time, what, step, _ in (event for events in played.attempts for event in events):
        if what != "cost" and (steps or what != "step") and (played.job.lag or what != "staged"):
            rows.append(f"{stamp(time)},{names.get(what, what)}" + f",{step}" * steps)
    return "\n".join(rows) + "\n"


def plain(played, durable=True):
    """The log of a script that knows nothing of checkpace."""
    lines = {
        "launch": "INFO starting up",
        "step": "INFO update={} ppl=7.31",
        "staged": "INFO async checkpoint of update {} started" if played.job.lag else "",
        "saved": "INFO checkpoint of update {} complete" * durable,
    }
    return "".join(
        f"{stamp(time)},000 {lines[what].format(step)}\n"
        for events in played.attempts
        for time, what, step, _ in events
        if lines.get(what)
    )


def megatron(played, *, dated=True, stride=5, durable=True):
    """`dated` is whether each iteration's line has a time, as it has since 2024."""
    return "".join(
        f"{line}\n"
        for life, events in zip(played.lives, played.attempts, strict=True)
        for line in _megatron_lines(played.job, life, events, dated, stride, durable)
    )


def _megatron_lines(job, life, events, dated, stride, durable):
    timer = (0, 0)
    for time, what, step, blocked in events:
        at = f"iteration {step:7d}"
        if what == "launch":
            yield f"using world size: {life.ranks}, data-parallel size: 4, context-parallel size: 1"
            if life.seconds > job.restore:
                yield "time to initialize megatron (seconds): 30.000"
                yield f"[after megatron is initialized] datetime: {stamp(time + 30)} "
        elif what == "restored":
            timer = (time, step)
            loaded = f"  successfully loaded checkpoint from /ckpt [ t 1/2, p 1/1 ] at {at}"
            yield loaded if step else "    will not load any checkpoints and will start from random"
            yield f"[before the start of training step] datetime: {stamp(time)} "
        elif what == "step" and step % stride == 0:
            step_s, timer = (time - timer[0]) / (step - timer[1]), (time, step)
            yield (
                (f" [{stamp(time)}]" if dated else "")
                + f" iteration {step:8d}/  500000 | consumed samples: "
                f"{8 * step:12d} | elapsed time per iteration (ms): {1000 * step_s:.1f} | "
                "lm loss: 2.718282E+00 |"
            )
        elif what == "saving":
            yield f"saving checkpoint at {at} to /ckpt in torch_dist format"
        elif what == "staged":
            timer = (timer[0] + blocked, timer[1])
            done = "scheduled an async checkpoint save at" if job.lag else None
            yield f"  {done or 'successfully saved checkpoint from'} {at} to /ckpt"
            yield f"    save-checkpoint {'.' * 30}: ({1000 * blocked:.2f}, {1000 * blocked:.2f})"
        elif what == "saved" and job.lag and durable:
            yield f"  successfully saved checkpoint from {at} to /ckpt"
        elif what == "finished":
            yield f"[after training is done] datetime: {stamp(time)} "
        elif what == "left":
            yield f"[exiting program after receiving SIGTERM.] datetime: {stamp(time)} "


def sacct(played, states, before=15, after=45, zone=0):
    """Each allocation begins a little before its process, and outlasts it."""
    rows = ["JobID|State|Start|End|AllocTRES"]
    for state, life, events in zip(states, played.lives, played.attempts, strict=True):
        ends = (events[0][0] - before + zone, events[-1][0] + after + zone)
        times = "|".join(stamp(end, "%Y-%m-%dT%H:%M:%S") for end in ends)
        rows.append(f"77|{state}|{times}|gres/gpu={life.ranks},node=1")
    return "\n".join(rows) + "\n"
