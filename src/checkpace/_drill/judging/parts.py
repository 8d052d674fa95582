"""Which parts of the state came back, by their digests at the save and after the restore."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from checkpace._core.ledger import FOUND
from checkpace._drill.judging.outcome import Outcome
from checkpace._drill.trials import Trial

_NAMES = {"checkpace.rng": "rng", "checkpace.data": "data_position", "batch": "data_position"}
_USUAL = ("model", "optimizer", "scheduler", "rng", "data_position")
_WORDS = {"rng": "RNG", "data_position": "data position"}


def judge(trial: Trial, *, matched_exactly: bool, has_run: bool) -> dict[str, Outcome]:
    """By each part's name. `has_run` says that the script gave its state to a Run."""
    found: dict[str, Outcome] = {}
    for step, rank, key, is_back in _compared(trial):
        plain = key.removeprefix(FOUND)
        name = _NAMES.get(plain, "rng" if key.startswith(f"{FOUND}rng.") else plain)
        if is_back:
            found.setdefault(name, Outcome("passed", ""))
        # A script may set such a part later, or never use it. Its losses then say so.
        elif not (key.startswith(FOUND) and matched_exactly):
            where = f" on rank {rank}" * (rank > 0)
            what = f"The {_WORDS.get(name, name)} of step {step:,} did not come back{where}."
            found[name] = Outcome("failed", f"{what} {_advice(key, has_run=has_run)}")
    return found


def order(name: str) -> tuple[int, str]:
    return (_USUAL.index(name) if name in _USUAL else len(_USUAL)), name


def _compared(trial: Trial) -> Iterator[tuple[int, int, str, bool]]:
    moving = _moving(list(trial.first.digests.items()))
    for (at, step, rank), parts in trial.second.digests.items() if trial.second else ():
        saved = trial.first.digests.get(("save", step, rank), {}) if at == "restore" else {}
        for key in sorted(parts.keys() & saved.keys()):
            # A generator that training never draws from may hold any seed.
            if not key.startswith(f"{FOUND}rng.") or key in moving:
                yield step, rank, key, parts[key] == saved[key]


def _moving(digests: Sequence[tuple[tuple[str, int, int], dict[str, str]]]) -> set[str]:
    values: dict[tuple[str, int], set[str]] = defaultdict(set)
    for (_, _, rank), parts in digests:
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
