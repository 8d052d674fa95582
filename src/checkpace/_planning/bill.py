"""Work out what a plan costs in compute and, at the user's own prices, in money."""

from checkpace._core.documents.plan import Bill, Outcome
from checkpace._core.documents.plan_inputs import PlanInputs

_HOURS_IN_MONTH = 730.0
_GB = 1e9


def bill(
    expected: Outcome,
    inputs: PlanInputs,
    gpus_per_node: float | None,
    *,
    tolerated: float,
    gained: float | None,
) -> Bill:
    """Price a plan.

    `tolerated` is its loss beyond the best candidate's, and `gained` is its gain over `--current`.
    """
    gpus = job_gpus(inputs, gpus_per_node)

    def hours(size: float | None, loss: float | None) -> float | None:
        return 24 * size * loss if size and loss is not None else None

    def cost(price: float | None, used_each_hour: float | None) -> float | None:
        """Give the cost for each productive hour."""
        if price is None or used_each_hour is None or expected.total_loss > 1 - 1e-9:
            return None
        return price * used_each_hour / (1 - expected.total_loss)

    retained, written = expected.bytes_retained, expected.bytes_per_day
    of_gpus = cost(inputs.gpu_price, gpus)
    of_storage = cost(inputs.storage_price, retained / _GB / _HOURS_IN_MONTH if retained else None)
    of_writes = cost(inputs.io_price, written / _GB / 24 if written else None)
    priced = [part for part in (of_gpus, of_storage, of_writes) if part is not None]
    return Bill(
        gpu_hours_lost_per_day=hours(gpus, min(expected.total_loss, 1)),
        node_hours_lost_per_day=hours(inputs.nodes, min(expected.total_loss, 1)),
        tolerance_gpu_hours_per_day=hours(gpus, tolerated),
        gained_gpu_hours_per_day=hours(gpus, gained),
        gpu_cost_per_productive_hour=of_gpus,
        storage_cost_per_productive_hour=of_storage,
        io_cost_per_productive_hour=of_writes,
        cost_per_productive_hour=sum(priced) if priced else None,
    )


def job_gpus(inputs: PlanInputs, gpus_per_node: float | None) -> float | None:
    """Count the job's GPUs. The log's `gpus_per_node` stands in where the user gave none."""
    if inputs.gpus:
        return inputs.gpus
    per_node = inputs.gpus_per_node or gpus_per_node
    return inputs.nodes * per_node if inputs.nodes and per_node else None
