"""Judge which parts of the state came back, by their digests at the save and after the restore.

A digest's key is a name in the script's state. A key that begins with `FOUND` is of something that
checkpace found in the process, and that the script may never have saved.
"""

from collections import defaultdict
from collections.abc import Iterator

from checkpace._core import ledger
from checkpace._core.ledger import FOUND
from checkpace._drill.judging.judgement import PASSED, Judgement
from checkpace._drill.reference import Reference
from checkpace._drill.trial import DrillTrial
from checkpace._drill.watching.trace import LaunchTrace

_FOUND_RNG = f"{FOUND}rng."
_PART_OF_KEY = {"checkpace.rng": "rng", "checkpace.data": "data_position", "batch": "data_position"}
_USUAL_PARTS = ("model", "optimizer", "scheduler", "rng", "data_position")
_SLOW_TO_SHOW = ("optimizer", "scheduler")
"""The loss of one of these may change the losses only after the drill's last step."""
_IN_WORDS = {"rng": "RNG", "data_position": "data position"}


def judge_state(
    trial: DrillTrial, reference: Reference, *, losses_were_exact: bool
) -> dict[str, Judgement]:
    """Give a judgement for each part that has digests, by the part's name."""
    judgements: dict[str, Judgement] = {}
    for step, rank, key, came_back in _compare_digests(trial, reference):
        part = _part_of(key)
        if came_back:
            judgements.setdefault(part, PASSED)
            continue
        if losses_were_exact and key.startswith(FOUND) and part not in _SLOW_TO_SHOW:
            # The script may restore this after the digest was made, and its losses show it did.
            continue
        where = f" on rank {rank}" if rank > 0 else ""
        problem = f"The {_IN_WORDS.get(part, part)} of step {step:,} did not come back{where}."
        judgements[part] = Judgement("failed", f"{problem} {_advise(key, trial.interrupted)}")
    return judgements


def display_order(part: str) -> tuple[int, str]:
    """Sort the usual parts first, and the script's own by name."""
    position = _USUAL_PARTS.index(part) if part in _USUAL_PARTS else len(_USUAL_PARTS)
    return position, part


def _part_of(key: str) -> str:
    if key.startswith(_FOUND_RNG):
        return "rng"
    name = key.removeprefix(FOUND)
    return _PART_OF_KEY.get(name, name)


def _compare_digests(
    trial: DrillTrial, reference: Reference
) -> Iterator[tuple[int, int, str, bool]]:
    """Yield the step, the rank and the key of each restored digest, and whether it is as saved."""
    if not trial.relaunch:
        return
    changing = _changing_keys(trial.interrupted) | _changing_keys(reference.runs[0])
    at_saves = _merge_digests(trial.interrupted)
    for (moment, step, rank), restored in _merge_digests(trial.relaunch).items():
        if moment != "restore":
            continue
        saved = at_saves.get(("save", step, rank), {})
        for key in sorted(restored.keys() & saved.keys()):
            # A generator that training never draws from may hold any seed.
            if not key.startswith(_FOUND_RNG) or key in changing:
                yield step, rank, key, restored[key] == saved[key]


def _merge_digests(trace: LaunchTrace) -> dict[tuple[str, int, int], dict[str, str]]:
    """Join the records of each moment ("save" or "restore"), step and rank."""
    merged: dict[tuple[str, int, int], dict[str, str]] = defaultdict(dict)
    for rank, _, record in trace.digests:
        merged[record.at, record.step, rank].update(record.parts)
    return merged


def _changing_keys(trace: LaunchTrace) -> set[str]:
    """Find the keys whose digest changed during a launch, on any rank."""
    values: dict[tuple[str, int], set[str]] = defaultdict(set)
    for (_, _, rank), digests in _merge_digests(trace).items():
        for key, digest in digests.items():
            values[key, rank].add(digest)
    return {key for (key, _), digests in values.items() if len(digests) > 1}


def _advise(key: str, trace: LaunchTrace) -> str:
    if key.removeprefix(FOUND) == "batch":
        return (
            "The next batch was another one. Draw the order from a seeded generator, or use a "
            "loader with a state_dict."
        )
    if not key.startswith(FOUND):
        return "It was saved. Look for skip=, or for code that resets it after the restore."
    if key.startswith(_FOUND_RNG):
        return f"Save and restore the generator of {key.removeprefix(_FOUND_RNG)}, for each rank."
    if any(launch.format.startswith("checkpace") for launch in trace.records_of(ledger.Launch)):
        return "Add it to the Run's state."
    return "Save it, and load it on a resume."
