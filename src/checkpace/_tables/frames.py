"""Build and change a frame of millions of rows without holding two copies of it.

Polars copies a frame that is in pieces for every query. These functions keep a frame in one piece,
and work on one column at a time. They empty the frames that they are given, to free the memory.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import polars as pl

_READ_AHEAD = 2
# Polars' allocator hands back a freed column of this length at once, and shorter ones only later.
_PIECE_ROWS = 2**21


def convert_in_background(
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
            # This also runs after an error in reading, so that the earliest bad line is named.
            rest = [future.result() for future in waiting]
    yield from rest


def collect(batches: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Join the batches into one frame as they arrive."""
    pieces: list[pl.DataFrame] = []
    small: list[pl.DataFrame] = []
    for batch in batches:
        small.append(batch)
        if sum(map(len, small)) >= _PIECE_ROWS:
            pieces.append(concat(small))
            small.clear()
    pieces += small
    small.clear()
    return concat(pieces) if pieces else pl.DataFrame()


def concat(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """Join the frames into one, with nulls where a frame lacks a column."""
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


def map_columns(frame: pl.DataFrame, change: Callable[[pl.Series], pl.Series]) -> pl.DataFrame:
    """Make a new frame by changing each column in turn."""
    return pl.DataFrame([change(frame.drop_in_place(name)) for name in frame.columns])


def drop_rows(
    frame: pl.DataFrame, unwanted: pl.Series, reason: str, left_out: Counter[str]
) -> pl.DataFrame:
    """Remove rows, and count them under `reason`, so that no row is lost in silence."""
    if not unwanted.any():
        return frame
    unwanted = unwanted.fill_null(False)
    left_out[reason] += int(unwanted.sum())
    wanted = ~unwanted
    return map_columns(frame, lambda column: column.filter(wanted))
