"""A rank's state at one step, copied and ready to write."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from checkpace._checkpoints.layout import Provenance
from checkpace._core.version import __version__
from checkpace._store import manifest, names
from checkpace._store.manifest import File, Manifest, Record, Stored
from checkpace._store.planning import Share
from checkpace._store.state.capture import Capture
from checkpace._store.watching import Watch


class Report(NamedTuple):
    """What rank 0 needs from each rank for the manifest."""

    shards: list[File]
    record: File
    parts: dict[str, int]
    generators: dict[str, int]
    differed: set[str]
    non_finite: dict[str, int]


@dataclass(frozen=True)
class Snapshot:
    """It refers to nothing in the state, which training goes on to change."""

    rank: int
    shards: list[memoryview]
    record: Record
    generators: dict[str, Any]
    differed: set[str]
    watch: Watch

    @classmethod
    def of(
        cls, rank: int, capture: Capture, share: Share, shards: list[memoryview], watch: Watch
    ) -> "Snapshot":
        record = Record(capture.state, capture.rng, share.renamed)
        return cls(rank, shards, record, capture.generators, share.differed, watch)

    def files(self) -> dict[str, memoryview]:
        """The shards, and then the record."""
        files = {names.shard_file(self.rank, n): data for n, data in enumerate(self.shards)}
        return files | {names.record_file(self.rank): memoryview(manifest.to_json(self.record))}

    def report(self, files: dict[str, memoryview], *, alone: bool) -> Report:
        *shards, record = (
            File(name, len(data), manifest.checksums(data)) for name, data in files.items()
        )
        state = self.record.state
        parts = {name: 0 if alone else _digest(_shared(node)) for name, node in state.items()}
        generators = {} if alone else {k: _digest(node) for k, node in self.generators.items()}
        return Report(
            shards, record, parts, generators, self.differed, self.watch.scan(self.shards)
        )


def summarize(
    step: int, reports: list[Report], table: dict[str, Stored], provenance: Provenance
) -> Manifest:
    first = reports[0]
    parts = list({name: None for each in reports for name in each.parts})
    return Manifest(
        step=step,
        saved_at=datetime.now(UTC),
        written_by=f"checkpace {__version__}",
        world_size=len(reports),
        parts=parts,
        differed=[
            name
            for name in parts
            if any(
                name in r.differed or r.parts.get(name) != first.parts.get(name) for r in reports
            )
        ],
        alike=[
            path
            for path, digest in first.generators.items()
            if all(each.generators.get(path) == digest for each in reports)
        ],
        files=[file for each in reports for file in each.shards] + [r.record for r in reports],
        tensors=table,
        provenance=provenance,
    )


def _digest(node: Any) -> int:
    return xxh3_64_intdigest(msgspec.json.encode(node))


def _shared(node: Any) -> Any:
    """Without what is expected to differ between ranks."""
    if isinstance(node, list):
        return [_shared(item) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("$") in ("per_rank", "generator"):
        return None
    return {key: _shared(item) for key, item in node.items()}
