from collections.abc import Iterable
from typing import Unpack

from checkpace._api.arguments import Path
from checkpace._api.costs import with_costs
from checkpace._api.costs.checks import check_costs, require_save
from checkpace._api.options import PlanOptions, read_options
from checkpace._core.documents.fit import Fit
from checkpace._core.documents.logs import LogInputs
from checkpace._core.documents.plan import Plan, PlanInputs, PlanSegment
from checkpace._core.errors import InputError
from checkpace._core.vocabulary import Progress
from checkpace._planning import checks, risks
from checkpace._planning.bill import job_gpus
from checkpace._planning.decision import decide
from checkpace._planning.improvements import improvements
from checkpace._planning.outlook import Outlook

_JOB_KEYS = {"logs", "gpus", "nodes", "gpus_per_node"}


def plan(
    *logs: Path | Iterable[Path],
    on_progress: Progress | None = None,
    **options: Unpack[PlanOptions],
) -> Plan:
    """The longest feasible interval whose loss is within the tolerance of the lowest.

    From a log, that must hold at both ends of the rate's interval and under every reading.
    The options are the flags of `checkpace plan`, such as `save="90s"` and `mtbf="8h"`.
    `interval_s` is None when no candidate is feasible. Raises `InputError` for bad input.
    """
    given, of_costs = with_costs(read_options(logs, options, PlanOptions.__annotations__))
    require_save(given)
    inputs = PlanInputs(**given)
    check_costs(inputs, inputs)
    _check_rate(inputs, given.keys() & LogInputs.model_fields.keys() - _JOB_KEYS)
    fit: Fit | None = None
    segments: tuple[PlanSegment, ...] = ()
    if inputs.logs:
        # Here, so that a plan from --mtbf does not wait for Polars and SciPy.
        from checkpace._planning.logs import study_logs

        outlooks, segments, fit = study_logs(inputs, on_progress)
    else:
        mtbf_s = inputs.mtbf_s or (inputs.gpu_mtbf_s or 0) / (job_gpus(inputs, None) or 1)
        outlooks = [Outlook.typed(mtbf_s, inputs)]
    _check_prices(inputs, fit)
    decision = decide(outlooks, inputs)
    findings = (
        *decision.findings,
        *of_costs,
        *(fit.findings if fit else ()),
        *checks.check_inputs(inputs),
        *risks.notice_findings(inputs, inputs, outlooks[0].estimate),
    )
    return Plan._extending(
        decision,
        findings=findings,
        inputs=inputs,
        improvements=improvements(outlooks, decision, inputs),
        segments=segments,
        fit=fit,
    )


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
    if inputs.storage_price is not None and not inputs.size_bytes:
        raise InputError("--storage-price needs what is stored. Add --size.")
