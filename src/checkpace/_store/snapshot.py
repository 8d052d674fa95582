"""Hold a rank's state at one step, copied and ready to write, and describe it for the manifest."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from checkpace._checkpoints import divergence
from checkpace._checkpoints.layout import Provenance
from checkpace._core.version import __version__
from checkpace._store import manifest, names
from checkpace._store.manifest import Manifest, RankRecord, StoredFile, Table
from checkpace._store.planning import Share
from checkpace._store.state.capture import Capture
from checkpace._store.watching import Watch


class RankReport(NamedTuple):
    """What rank 0 needs from each rank for the manifest."""

    shards: list[StoredFile]
    record: StoredFile
    parts: dict[str, int]
    """A digest of each part's nodes, by which rank 0 sees whether the ranks differ."""
    generators: dict[str, int]
    """A digest of each random generator's state."""
    differed: set[str]
    """The parts in which this rank has tensors of its own."""
    non_finite: dict[str, int]


@dataclass(frozen=True)
class Snapshot:
    """One rank's copy of a step. It refers to nothing in the state, which training changes."""

    rank: int
    shards: list[memoryview]
    record: RankRecord
    generators: dict[str, Any]
    differed: set[str]
    watch: Watch

    @classmethod
    def of(
        cls, rank: int, capture: Capture, share: Share, shards: list[memoryview], watch: Watch
    ) -> "Snapshot":
        record = RankRecord(
            capture.state, capture.rng, share.renamed, capture.unlisted, capture.pretrained
        )
        return cls(rank, shards, record, capture.generators, share.differed, watch)

    def files(self) -> dict[str, memoryview]:
        """Return the bytes of each file by its name: the shards first, and the record last."""
        files = {
            names.shard_file(self.rank, number): data for number, data in enumerate(self.shards)
        }
        return files | {names.record_file(self.rank): memoryview(manifest.to_json(self.record))}

    def report(self, files: dict[str, memoryview], *, alone: bool) -> RankReport:
        """Checksum and scan the files. A rank that is `alone` needs no digests to compare."""
        *shards, record = (
            StoredFile(name, len(data), manifest.checksums(data)) for name, data in files.items()
        )
        if alone:
            parts, generators = dict.fromkeys(self.record.state, 0), {}
        else:
            parts = {name: _digest(_shared(node)) for name, node in self.record.state.items()}
            generators = {path: _digest(node) for path, node in self.generators.items()}
        return RankReport(
            shards, record, parts, generators, self.differed, self.watch.scan(self.shards)
        )


def merge_reports(runs: list[list[RankReport]]) -> list[RankReport]:
    """Join some ranks' reports. The first speaks for all on the weights that are not finite.

    When training diverges, every rank may name every weight.
    """
    found = divergence.worst(run[0].non_finite for run in runs)
    reports = [report for run in runs for report in (run[0]._replace(non_finite={}), *run[1:])]
    reports[0] = reports[0]._replace(non_finite=found)
    return reports


def summarize(
    step: int, reports: list[RankReport], table: Table, provenance: Provenance
) -> Manifest:
    """Make the manifest from every rank's report."""
    first = reports[0]
    parts = list(dict.fromkeys(name for report in reports for name in report.parts))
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
                name in report.differed or report.parts.get(name) != first.parts.get(name)
                for report in reports
            )
        ],
        alike=[
            path
            for path, digest in first.generators.items()
            if all(report.generators.get(path) == digest for report in reports)
        ],
        files=[file for report in reports for file in report.shards]
        + [report.record for report in reports],
        tensors=table.tensors,
        headers=table.headers,
        provenance=provenance,
    )


def _digest(node: Any) -> int:
    return xxh3_64_intdigest(msgspec.json.encode(node))


def _shared(node: Any) -> Any:
    """Return a node without the values that are expected to differ between ranks."""
    if isinstance(node, list):
        return [_shared(item) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("$") in ("per_rank", "generator"):
        return None
    return {key: _shared(item) for key, item in node.items()}
