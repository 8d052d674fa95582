"""Which parts of the state came back, by their digests at the save and after the restore."""

from collections import defaultdict
from collections.abc import Iterator

from checkpace._core import ledger
from checkpace._core.ledger import FOUND
from checkpace._drill.judging.outcome import Outcome
from checkpace._drill.reference import Reference
from checkpace._drill.trials import Trial
from checkpace._drill.watching.trace import Trace

_NAMES = {"checkpace.rng": "rng", "checkpace.data": "data_position", "batch": "data_position"}
_USUAL = ("model", "optimizer", "scheduler", "rng", "data_position")
_TELL_LATE = ("optimizer", "scheduler")
_WORDS = {"rng": "RNG", "data_position": "data position"}


def judge(trial: Trial, reference: Reference, *, matched_exactly: bool) -> dict[str, Outcome]:
    """By each part's name."""
    found: dict[str, Outcome] = {}
    has_run = any(e.format.startswith("checkpace") for e in trial.first.all(ledger.Launch))
    for step, rank, key, is_back in _compared(trial, reference):
        plain = key.removeprefix(FOUND)
        name = _NAMES.get(plain, "rng" if key.startswith(f"{FOUND}rng.") else plain)
        # A script may set these later, and then its very next loss shows that it did. A lost
        # optimizer or scheduler may tell only after the drill's last step.
        excused = matched_exactly and key.startswith(FOUND) and name not in _TELL_LATE
        if is_back:
            found.setdefault(name, Outcome("passed", ""))
        elif not excused:
            where = f" on rank {rank}" * (rank > 0)
            what = f"The {_WORDS.get(name, name)} of step {step:,} did not come back{where}."
            found[name] = Outcome("failed", f"{what} {_advice(key, has_run=has_run)}")
    return found


def order(name: str) -> tuple[int, str]:
    return (_USUAL.index(name) if name in _USUAL else len(_USUAL)), name


def _compared(trial: Trial, reference: Reference) -> Iterator[tuple[int, int, str, bool]]:
    moving = _moving(trial.first) | _moving(reference.runs[0])
    for (at, step, rank), parts in trial.second.digests.items() if trial.second else ():
        saved = trial.first.digests.get(("save", step, rank), {}) if at == "restore" else {}
        for key in sorted(parts.keys() & saved.keys()):
            # A generator that training never draws from may hold any seed.
            if not key.startswith(f"{FOUND}rng.") or key in moving:
                yield step, rank, key, parts[key] == saved[key]


def _moving(trace: Trace) -> set[str]:
    values: dict[tuple[str, int], set[str]] = defaultdict(set)
    for (_, _, rank), parts in trace.digests.items():
        for key, value in parts.items():
            values[key, rank].add(value)
    return {key for (key, _), seen in values.items() if len(seen) > 1}


def _advice(key: str, *, has_run: bool) -> str:
    plain = key.removeprefix(FOUND)
    if plain == "batch":
        return (
            "The next batch was another one. Draw the order from a seeded generator, or use a "
            "loader with a state_dict."
        )
    if not key.startswith(FOUND):
        return "It was saved. Look for skip=, or for code that resets it after the restore."
    if plain.startswith("rng."):
        return f"Save and restore the generator of {plain.removeprefix('rng.')}, for each rank."
    return "Add it to the Run's state." if has_run else "Save it, and load it on a resume."
