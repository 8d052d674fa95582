"""Find out which tensors stay the same from one save to the next, such as a LoRA job's base model.

Such *steady* tensors are laid out in files of their own, which `reuse` then need not write again.
The first save goes by a guess, and later ones by the tensors' hashes. A wrong answer from here
only costs time, since a file is reused only if its bytes are the right ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from xxhash import xxh3_64_intdigest, xxh3_128, xxh3_128_digest

from checkpace._distributed.ranks import Ranks
from checkpace._store.shards import Shard
from checkpace._store.state import holders, optimizers, tensors

WORTHWHILE_BYTES = 256 * 2**10
"""Fewer bytes than this are written faster than they are looked for."""
_SAMPLE_BYTES = 1024
_SAVES_TO_SETTLE = 3
"""A tensor that has been seen to change counts as steady once it has stayed for this many saves."""


@dataclass(slots=True)
class _History:
    """What the saves so far have shown of one tensor."""

    sample: int
    digest: bytes | None
    """It is None if the sample had changed, which spares most tensors a hash of all their bytes."""
    changes: int = 0
    saves_unchanged: int = 0
    """How many saves in a row, up to the last, have found it as it was."""
    comparisons: int = 0

    def update(self, data: memoryview) -> None:
        sample = _sample(data)
        digest = xxh3_128_digest(data) if sample == self.sample else None
        self.comparisons += 1
        if digest is not None and digest == self.digest:
            self.saves_unchanged += 1
        elif digest is None or self.digest is not None:
            self.changes += 1
            self.saves_unchanged = 0
        self.sample, self.digest = sample, digest

    def looks_steady(self, was_steady: bool) -> bool:
        if was_steady:
            # One change, such as a merge of the adapter, is no reason to lay the files out anew.
            return self.changes == 0 or (self.changes == 1 and self.comparisons > 1)
        return self.saves_unchanged >= (_SAVES_TO_SETTLE if self.changes else 1)


class Steadiness:
    """Keeps the set of steady tensors for one Store, by their keys in a capture."""

    def __init__(self) -> None:
        self.keys: frozenset[str] = frozenset()
        self._histories: dict[str, _History] = {}
        self._has_observed = self._found_unchanged = False
        self._unreliable: set[str] = set()
        """These looked steady and were not. They get no second chance, so the layout settles."""

    @property
    def expects_reuse(self) -> bool:
        """Whether some of this rank's next files will probably not have to be written."""
        return bool(self.keys) or self._found_unchanged

    def guess(self, state: Mapping[str, Any], captured: Mapping[str, Tensor]) -> None:
        """Until a save has been observed, take the parameters that nothing trains for steady."""
        if self._has_observed:
            return
        self.keys = frozenset()
        untrained = _untrained(state)
        if sum(parameter.nbytes for parameter in untrained) >= WORTHWHILE_BYTES:
            identities = set(map(tensors.identity, untrained))
            self.keys = frozenset(
                key for key, tensor in captured.items() if tensors.identity(tensor) in identities
            )

    def observe(self, shards: Sequence[Shard], files: Sequence[memoryview]) -> dict[int, bytes]:
        """Compare a rank's staged files with the last save's.

        Return a digest for each file that an earlier checkpoint may hold too, by its number.
        """
        histories: dict[str, _History] = {}
        unchanged = {}
        for number, (shard, file) in enumerate(zip(shards, files, strict=True)):
            digest, may_be_stored = xxh3_128(shard.header), shard.bytes >= WORTHWHILE_BYTES
            for item, start in shard.places:
                key, data = _capture_key(item.key), file[start : start + item.bytes]
                if history := self._histories.get(key):
                    history.update(data)
                    may_be_stored &= history.saves_unchanged > 0
                else:
                    history = _History(_sample(data), xxh3_128_digest(data))
                    # The launch before this one may have stored it.
                    may_be_stored &= item.is_steady
                histories[key] = history
                digest.update(history.digest or b"")
            if may_be_stored:
                unchanged[number] = digest.digest()
        self._histories, self._has_observed = histories, True
        self._found_unchanged = bool(unchanged)
        return unchanged

    def regroup(self, ranks: Ranks, shards: Sequence[Shard]) -> None:
        """Change the set if that would spare a rank much writing. All ranks call this together."""
        steady = {
            key
            for key, history in self._histories.items()
            if key not in self._unreliable and history.looks_steady(key in self.keys)
        }
        if not ranks.gather_and_broadcast(lambda: _is_wasteful(shards, steady), any):
            return
        # Each rank has seen only what it writes, and the ranks must end with one set.
        agreed, refuted = ranks.merge_and_broadcast(
            lambda: (steady, self._histories.keys() - steady), _join_views, self._agree
        )
        self.keys = agreed
        self._unreliable |= refuted

    def _agree(self, view: tuple[set[str], set[str]]) -> tuple[frozenset[str], set[str]]:
        steady, changing = view
        return frozenset(steady - changing), changing & (steady | self.keys)


def _join_views(views: list[tuple[set[str], set[str]]]) -> tuple[set[str], set[str]]:
    """Join the keys that some ranks found steady, and those that they found changing."""
    steady = set[str]().union(*(seen for seen, _ in views))
    changing = set[str]().union(*(seen for _, seen in views))
    return steady, changing


def _is_wasteful(shards: Sequence[Shard], steady: set[str]) -> bool:
    """Tell whether many steady bytes are written again because they share files with others."""
    wasted = changing = 0
    for shard in shards:
        moving = [item.bytes for item, _ in shard.places if _capture_key(item.key) not in steady]
        if moving:
            changing += sum(moving)
            wasted += shard.bytes - len(shard.header) - sum(moving)
    return wasted > max(WORTHWHILE_BYTES, changing / 2)


def _untrained(state: Mapping[str, Any]) -> list[Tensor]:
    """List the modules' parameters that need no gradient, or that the state's optimizers lack."""
    parts = [part for value in state.values() for part in holders.held_by(value)]
    stepped = {
        id(parameter)
        for part in parts
        if isinstance(part, Optimizer)
        for parameter in optimizers.parameters(part)
    }
    parameters = [p for part in parts if isinstance(part, nn.Module) for p in part.parameters()]
    # An optimizer that holds none of them works on master copies, and tells nothing.
    knows_stepped = any(id(parameter) in stepped for parameter in parameters)
    return [
        parameter
        for parameter in parameters
        if not parameter.requires_grad or (knows_stepped and id(parameter) not in stepped)
        if tensors.is_plain(parameter)
    ]


def _sample(data: memoryview) -> int:
    start = max(len(data) - _SAMPLE_BYTES, 0) // 2
    return xxh3_64_intdigest(data[start : start + _SAMPLE_BYTES])


def _capture_key(stored_key: str) -> str:
    """Drop the suffix that marks one rank's version of a tensor."""
    return stored_key.partition("@")[0]
