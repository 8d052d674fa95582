"""Build and change a table of millions of rows without holding two copies of it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import polars as pl

_READ_AHEAD = 2
# Polars' allocator hands back a freed column of this length at once, and shorter ones only later.
_PIECE_ROWS = 2**21


def overlapped(
    convert: Callable[[pl.DataFrame], pl.DataFrame], batches: Iterable[pl.DataFrame]
) -> Iterator[pl.DataFrame]:
    """Convert the batches in order on a second thread, while this one reads ahead."""
    waiting: deque[Future[pl.DataFrame]] = deque()
    with ThreadPoolExecutor(1) as worker:
        try:
            for batch in batches:
                waiting.append(worker.submit(convert, batch))
                if len(waiting) > _READ_AHEAD:
                    yield waiting[0].result()
                    waiting.popleft()
        finally:
            # Also after an error in reading, so that the earliest bad line is the one named.
            rest = [each.result() for each in waiting]
    yield from rest


def stacked(parts: Iterable[pl.DataFrame]) -> pl.DataFrame:
    pieces: list[pl.DataFrame] = []
    small: list[pl.DataFrame] = []
    for part in parts:
        small.append(part)
        if sum(map(len, small)) >= _PIECE_ROWS:
            pieces.append(joined(small))
            small.clear()
    pieces += small
    small.clear()
    return joined(pieces) if pieces else pl.DataFrame()


def joined(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """One table in one piece, as Polars copies any other for each query. This uses up `frames`."""
    dtypes = {name: dtype for frame in frames for name, dtype in frame.schema.items()}
    lengths = list(map(len, frames))

    def column(name: str) -> pl.Series:
        absent = pl.Series(name, dtype=dtypes[name])
        parts = [
            frame.drop_in_place(name) if name in frame else absent.clear(length)
            for frame, length in zip(frames, lengths, strict=True)
        ]
        return pl.concat(parts, rechunk=True)

    return pl.DataFrame([column(name) for name in dtypes])


def rebuilt(frame: pl.DataFrame, change: Callable[[pl.Series], pl.Series]) -> pl.DataFrame:
    """Change each column in turn. This uses up `frame`."""
    return pl.DataFrame([change(frame.drop_in_place(name)) for name in frame.columns])
