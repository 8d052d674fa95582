"""Follow the ledger that a script writes for a drill."""

from pathlib import Path

from checkpace._core import ledger
from checkpace._drill.watching.trace import Save, Steps, Trace


class Ledgers:
    """The files that are there already are an earlier launch's."""

    def __init__(self, folder: Path, trace: Trace) -> None:
        self.steps = Steps()
        self._folder, self._trace = folder, trace
        self._earlier = set(self._files())
        self._read: dict[str, tuple[int, int]] = {}
        self._metrics: ledger.Metrics = {}

    def poll(self, now: float) -> None:
        for name in sorted(set(self._files()) - self._earlier):
            if not (match := ledger.FILE.fullmatch(name)):
                continue
            offset, number = self._read.get(name, (0, 0))
            with (self._folder / name).open("rb") as file:
                file.seek(offset)
                lines = file.read().split(b"\n")[:-1]
            self._read[name] = (offset + sum(map(len, lines)) + len(lines), number + len(lines))
            for each, line in enumerate(lines, number + 1):
                if record := ledger.decode(line, str(self._folder / name), each):
                    self._take(record, int(match[2]), now)

    def _files(self) -> list[str]:
        return [each.name for each in self._folder.iterdir()] if self._folder.is_dir() else []

    def _take(self, record: ledger.Record, rank: int, now: float) -> None:
        trace = self._trace
        if isinstance(record, ledger.Digests):
            trace.digests.setdefault((record.at, record.step, rank), {}).update(record.parts)
            trace.hashing += [(now, record.took_s)] * (rank == 0)
        elif isinstance(record, ledger.Step):
            # A trainer's logged values stand until its next log, and belong to one step only.
            fresh, self._metrics = record.metrics != self._metrics, record.metrics
            self.steps.add(record.step, now, _loss(record.metrics) if fresh else None)
        elif rank == 0:
            trace.records.append(record)
            if isinstance(record, ledger.Saved):
                trace.saves.append(Save(record.step, now, self.steps.last))


def _loss(metrics: ledger.Metrics) -> float | None:
    names = sorted((name for name in metrics if "loss" in name.lower()), key=lambda n: (len(n), n))
    try:
        return float(metrics[names[0]]) if names else None
    except ValueError:
        return None
