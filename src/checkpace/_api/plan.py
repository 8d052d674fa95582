from collections.abc import Iterable
from typing import Unpack

from checkpace._api.arguments import Path
from checkpace._api.costs import with_costs
from checkpace._api.costs.checks import check_costs, require_save
from checkpace._api.options import PlanOptions, read_options
from checkpace._core.documents.fit import Fit, FitSegment, Mtbf
from checkpace._core.documents.logs import LogInputs
from checkpace._core.documents.plan import Decision, Plan, PlanInputs, PlanSegment
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import Progress
from checkpace._core.wording import counted, span
from checkpace._planning import checks, risks
from checkpace._planning.bill import job_gpus
from checkpace._planning.decision import decide

_JOB_KEYS = {"logs", "gpus", "nodes", "gpus_per_node"}
_FEWEST_INCIDENTS = 3


def plan(
    *logs: Path | Iterable[Path],
    on_progress: Progress | None = None,
    **options: Unpack[PlanOptions],
) -> Plan:
    """The longest feasible interval whose loss is within the tolerance of the lowest.

    The options are the flags of `checkpace plan`, such as `save="90s"` and `mtbf="8h"`.
    `interval_s` is None when no candidate is feasible. Raises `InputError` for bad input.
    """
    given, of_costs = with_costs(read_options(logs, options, PlanOptions.__annotations__))
    require_save(given)
    inputs = PlanInputs(**given)
    check_costs(inputs, inputs)
    _check_rate(inputs, given.keys() & LogInputs.model_fields.keys() - _JOB_KEYS)
    fit = _fit(inputs, on_progress) if inputs.logs else None
    _check_prices(inputs, fit)
    decision = decide(_mtbf(inputs, fit), fit, inputs)
    findings = (
        *decision.findings,
        *of_costs,
        *(fit.findings if fit else ()),
        *checks.check_inputs(inputs),
        *risks.notice_findings(inputs, inputs, fit),
    )
    segments = tuple(_segment(each, fit, inputs) for each in fit.segments) if fit else ()
    return Plan._extending(decision, findings=findings, inputs=inputs, segments=segments, fit=fit)


def _check_rate(inputs: PlanInputs, log_keys: set[str]) -> None:
    if sum(map(bool, (inputs.logs, inputs.mtbf_s, inputs.gpu_mtbf_s))) != 1:
        raise InputError(
            "Give the failure rate in exactly one way: a log, --mtbf 72h, "
            "or --gpu-mtbf 3000d with --gpus."
        )
    if inputs.logs and not inputs.job:
        raise InputError("The failure rate depends on the job's size. Add --gpus N or --nodes N.")
    if inputs.gpu_mtbf_s and not job_gpus(inputs, None):
        raise InputError("--gpu-mtbf is for one GPU. Add the job's size with --gpus N.")
    if not inputs.logs:
        flags = [f"--{key.removesuffix('_s').replace('_', '-')}" for key in sorted(log_keys)]
        for flag in flags + ["--model empirical"] * (inputs.model == "empirical"):
            raise InputError(f"{flag} needs a log. Give one in place of the mean time, or drop it.")


def _check_prices(inputs: PlanInputs, fit: Fit | None) -> None:
    if inputs.gpu_price is not None and not job_gpus(inputs, fit.gpus_per_node if fit else None):
        raise InputError("--gpu-price needs the job's GPUs. Add --gpus, or --gpus-per-node.")
    if inputs.io_price is not None and not inputs.size_bytes:
        raise InputError("--io-price needs the size of a checkpoint. Add --size.")
    if inputs.storage_price is not None and not (
        inputs.size_bytes and (inputs.keep or inputs.retain_s)
    ):
        raise InputError(
            "--storage-price needs what is stored. Add --size, and --keep or --retain."
        )


def _fit(inputs: PlanInputs, on_progress: Progress | None) -> Fit:
    # Here, so that a plan from --mtbf does not wait for Polars and SciPy.
    from checkpace._failures.estimate import fit_logs

    return fit_logs(LogInputs.model_validate(dict(inputs)), on_progress)


def _mtbf(inputs: PlanInputs, fit: Fit | None) -> Mtbf:
    if fit is None:
        gpus = job_gpus(inputs, None) or 1
        return Mtbf(mtbf_s=inputs.mtbf_s or (inputs.gpu_mtbf_s or 0) / gpus)
    if fit.mtbf is None:
        raise InputError(
            "The log has no exposure to these causes: its attempts took no time, or none "
            f"outlasted the burn-in of {span(inputs.burn_in_s)}. Export a longer period."
        )
    return fit.mtbf


def _segment(segment: FitSegment, whole: Fit, inputs: PlanInputs) -> PlanSegment:
    """Enough exposure is a few incidents, or the time for a few at the whole log's rate."""
    mtbf, usual_s = segment.mtbf, whole.mtbf and (whole.mtbf.mtbf_s or whole.mtbf.low_s)
    if mtbf and (segment.incidents >= _FEWEST_INCIDENTS or (mtbf.low_s or 0) >= (usual_s or 0)):
        if segment.downtime_s is None:
            segment = segment.model_copy(update={"downtime_s": whole.downtime_s})
        decision = decide(mtbf, segment, inputs, in_full=False)
    else:
        finding = Finding(
            code="too_little_exposure",
            message=f"{counted(segment.incidents, 'incident')} in "
            f"{counted(segment.attempts, 'attempt')} cannot set an interval. Use the whole log's.",
        )
        decision = Decision(interval_s=None, mtbf=mtbf, findings=(finding,))
    return PlanSegment._extending(
        decision,
        labels=segment.labels,
        attempts=segment.attempts,
        events=segment.events,
        findings=decision.findings + segment.findings,
    )
