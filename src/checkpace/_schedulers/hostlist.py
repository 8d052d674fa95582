"""Slurm's node lists, such as "gpu[01-04,07],login1"."""

import polars as pl

from checkpace._core.errors import InputError, quote

LONGEST_LIST = 1_000_000


def expand(lists: pl.DataFrame) -> pl.DataFrame:
    """A row for each node of each `nodelist`, in the column `node`. Other columns carry over."""
    node = pl.col("node")
    names = (
        lists.with_row_index("_list")
        .with_columns(
            node=pl.col("nodelist").cast(pl.String).str.extract_all(r"(?:[^,\[\s]|\[[^\]]*\])+")
        )
        .explode("node")
        .drop_nulls("node")
        .with_columns(_nodes=pl.len().over("_list").cast(pl.Int64))
    )
    done = []
    while len(names):
        is_range = node.str.contains(r"^[^\[]*\[\d{1,9}(-\d{1,9})?(,\d{1,9}(-\d{1,9})?)*\]")
        done.append(names.filter(~is_range))
        names = _open_first_range(names.filter(is_range))
    return pl.concat([*done, names]).drop("_list", "_nodes")


def _open_first_range(names: pl.DataFrame) -> pl.DataFrame:
    parts = pl.col("node").str.extract_groups(r"^(?<_head>[^\[]*)\[(?<_span>[^\]]*)\](?<_tail>.*)$")
    low, high = pl.col("_span").list.first(), pl.col("_span").list.last()
    count = (high.cast(pl.Int64) - low.cast(pl.Int64) + 1).clip(0)
    spans = (
        names.with_row_index("_row")
        .with_columns(parts.alias("_parts"))
        .unnest("_parts")
        .with_columns(pl.col("_span").str.split(","))
        .explode("_span")
        .with_columns(pl.col("_span").str.split("-"))
        # Each range takes the place of one name.
        .with_columns(pl.col("_nodes") + (count.sum() - pl.col("_row").n_unique()).over("_list"))
    )
    if len(huge := spans.filter(pl.col("_nodes") > LONGEST_LIST)):
        raise InputError(
            f"The node list {quote(huge['nodelist'][0])} is over the limit of {LONGEST_LIST:,} "
            "nodes. Correct or remove that row."
        )
    return (
        spans.with_columns(
            _number=pl.int_ranges(low.cast(pl.Int64), high.cast(pl.Int64) + 1),
            _width=low.str.len_chars(),
        )
        .explode("_number")
        .drop_nulls("_number")
        .with_columns(
            node=pl.concat_str(
                "_head", pl.col("_number").cast(pl.String).str.zfill("_width"), "_tail"
            )
        )
        .select(names.columns)
    )
