"""The receipt: the checks, the figures, and what the drill could not see."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime

from checkpace._core import host, ledger, samples
from checkpace._core.documents.drill import Baseline, DrillInputs, Receipt, Recovery
from checkpace._core.documents.measured import Storage
from checkpace._core.findings import Finding
from checkpace._core.wording import counted
from checkpace._drill.chain import Chain
from checkpace._drill.judging import budget, costs, notice
from checkpace._drill.judging.checks import Judgement, curve
from checkpace._drill.judging.outcome import WORST_FIRST, check
from checkpace._drill.reference import Reference
from checkpace._drill.trials import Trial


def write(
    inputs: DrillInputs,
    reference: Reference,
    chain: Chain,
    trials: Sequence[Trial],
    started_at: datetime,
    storage: Storage,
) -> Receipt:
    judged = Judgement(inputs, reference, trials, chain.grace_s)
    checks, rows = list(judged.checks()), judged.recoveries
    findings = list(_limits(inputs, reference, rows, storage))
    traces = [*reference.runs, *(t for each in trials for t in (each.first, each.second) if t)]
    timed = [each.notice_s for each in rows if each.notice_s is not None]
    allowed = None
    if chain.links:
        sent = [each for each in trials if each.kind == "notice"]
        cut_off = filter(None, (notice.cut_off_s(each, reference, chain.grace_s) for each in sent))
        save_s = costs.slowest_save_s(traces, reference)
        allowed = budget.work_out(chain.links, reference, save_s, [*timed, *cut_off])
        outcome = budget.judge(allowed)
        if inputs.notice or inputs.manifest or inputs.cloud or inputs.grace_s is not None:
            checks.append(check("notice_budget", outcome))
        elif outcome.verdict == "failed":
            findings.append(Finding(code="grace_too_short", message=outcome.detail))
    # A notice that did arrive outweighs what the scripts seem to say. No manifest's shell ran here.
    if not timed or inputs.manifest:
        findings += chain.blocked()
    # One that falls back has read a damaged checkpoint as well.
    restores = samples.summary_if_any(
        e.restore_s for e in rows if e.restore_s and e.kind != "damage"
    )
    verdict = min((each.verdict for each in checks), key=WORST_FIRST.index)
    return Receipt(
        passed=verdict == "passed",
        verdict=verdict,
        checks=tuple(checks),
        restore_s=restores.median if restores else None,
        restores_s=restores,
        load_s=costs.load_s(traces),
        saves=costs.save_costs(traces, reference),
        notices=notice.share(judged.notices),
        budget=allowed,
        reference=_baseline(reference, judged.noise),
        recoveries=tuple(rows),
        command=shlex.join(inputs.command),
        started_at=started_at,
        machine=host.machine(dict(Counter(host.nvidia().names))),
        storage=storage,
        kept_scratch=None,
        inputs=inputs,
        findings=tuple(findings),
    )


def _baseline(reference: Reference, noise: float | None) -> Baseline:
    first = reference.runs[0]
    return Baseline(
        runs=len(reference.runs),
        progress=first.source,
        saves_seen=reference.sees_saves,
        last_step=reference.grid[-1],
        ranks=reference.ranks,
        step_s=reference.step_s,
        start_s=min(min(run.steps.seen.values()) - run.began for run in reference.runs),
        deterministic=None if noise is None else noise == 0,
        noise=noise if noise is not None and math.isfinite(noise) else None,
        losses=curve(first),
        hosts=reference.slurm.get("NodeList"),
    )


def _limits(
    inputs: DrillInputs, reference: Reference, rows: Sequence[Recovery], storage: Storage
) -> Iterator[Finding]:
    kills = [each for each in rows if each.kind == "kill"]
    if not reference.sees_saves:
        yield Finding(
            code="saves_not_seen",
            message="The script's saves cannot be seen, so a resume from an older one than the "
            "last would pass. Give a pattern for the line that follows each: --saved REGEX",
        )
    if kills and not any(each.in_save for each in kills):
        yield Finding(
            code="no_kill_in_save",
            message="No kill came in mid-save, so a half-written checkpoint was not tried. The "
            "saves are too quick or too few: drill a larger model, or raise --kills.",
        )
    if reference.every and (inputs.kills or inputs.damage):
        yield Finding(
            code="saves_forced",
            message=f"The script saves too seldom for so short a run, so the drill had it save "
            f"every {counted(reference.every, 'step')}. Its own interval was not tried.",
        )
    if reference.stride > 1 and any(e.restore_s and e.saved_step is None for e in rows):
        yield Finding(
            code="restore_upper_bound",
            message=f"The script shows every {reference.stride:,} steps, so the restore time may "
            "hold that many, and more work may have been lost. Show each step, or give --saved.",
        )
    if reference.is_bunched:
        yield Finding(
            code="steps_in_bunches",
            message="The steps' lines arrive many at a time, so the moments of the kills, the work "
            "lost and the restore time are rough. Flush each line as it is written.",
        )
    if storage.file_system in host.IN_MEMORY:
        yield Finding(
            code="storage_in_memory",
            message=f"{storage.location} is in memory, so saves and restores are faster than on "
            "the job's own storage. Drill there: --scratch DIR",
        )
    own = {each.code: each.message for run in reference.runs for each in run.all(ledger.Warned)}
    yield from (Finding(code=code, message=message) for code, message in own.items())
