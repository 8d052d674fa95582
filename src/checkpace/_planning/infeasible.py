"""Say which limits leave no candidate, and what values would do."""

import math
from collections.abc import Sequence

from checkpace._core.documents.plan import Candidate
from checkpace._core.findings import Finding
from checkpace._core.wording import format_bytes, format_duration, format_duration_for_flag, listing
from checkpace._planning.constraints import Constraints

_ADJUSTABLE = {"bandwidth", "capacity", "rpo"}


def explain(constraints: Constraints, candidates: Sequence[Candidate], optimum_s: float) -> Finding:
    floors = {name: floor for name, floor in constraints.floors.items() if 0 < floor < math.inf}
    shortest_s, longest_s = max(floors.values(), default=0.0), constraints.longest_s
    binding = [
        f"--{name.replace('_', '-')} needs an interval of at least "
        f"{format_duration(floor, up=True)}"
        for name, floor in floors.items()
        if floor > longest_s or (constraints.feasible and floor == shortest_s)
    ]
    if constraints.floors.get("capacity") == math.inf:
        kept = constraints.limits.keep or 1
        binding.append(f"--capacity cannot hold the {kept} kept and the one being written")
    if longest_s <= 0:
        binding.append("--rpo leaves no time beyond one save and its lag")
    elif longest_s < math.inf and (constraints.feasible or longest_s < shortest_s):
        binding.append(f"--rpo allows an interval of at most {format_duration(longest_s)}")

    if not binding:
        binding.append(
            f"no whole number of steps lies between {format_duration(shortest_s)} and "
            f"{format_duration(longest_s)}"
        )

    if constraints.feasible:
        # Then the limits agree with each other, and only the user's candidates miss them.
        nearest = min(
            candidates, key=lambda c: max(shortest_s / c.interval_s, c.interval_s / longest_s)
        )
        ways = ["leaving out --candidates", _flags_for(constraints, nearest.interval_s)]
    elif 0 < longest_s < shortest_s:
        ways = [_flags_for(constraints, shortest_s), _flags_for(constraints, longest_s)]
    else:
        best_s = min(max(optimum_s, shortest_s), longest_s if longest_s > 0 else math.inf)
        ways = [_flags_for(constraints, best_s)]
    return Finding(
        code="infeasible",
        message=f"No candidate is feasible: {listing(binding)}. "
        f"What would do: {', or '.join(dict.fromkeys(filter(None, ways)))}",
    )


def _flags_for(constraints: Constraints, interval_s: float) -> str | None:
    """The limits that would admit this interval, if they can all be changed."""
    interval_s = constraints.in_steps(interval_s)
    rejected_by = constraints.rejected_by(interval_s)
    if not _ADJUSTABLE.issuperset(rejected_by):
        return None
    costs, size = constraints.costs, constraints.limits.size_bytes or 1
    needed = {
        "bandwidth": f"{format_bytes(size / interval_s, up=True)}/s",
        "capacity": format_bytes(constraints.retained(interval_s) or 1, up=True),
        "rpo": format_duration_for_flag(interval_s + costs.save_s + costs.lag_s),
    }
    return " ".join(f"--{name} {needed[name]}" for name in rejected_by)
