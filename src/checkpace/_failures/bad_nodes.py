"""Nodes that are in far more hardware incidents than their share of the work explains."""

import polars as pl
from scipy.special import gammainc

from checkpace._core.documents.fit import BadNode
from checkpace._failures.calendar import SIGNIFICANCE
from checkpace._failures.events import Events
from checkpace._failures.expected import Expected
from checkpace._schedulers import hostlist

FAR_MORE = 3.0
_FEWEST_INCIDENTS = 4
_NAMES_AT_ONCE = 500_000


def find_bad_nodes(expected: Expected, events: Events) -> tuple[BadNode, ...]:
    attempts = expected.sample.attempts
    if "nodelist" not in attempts or events.incidents < _FEWEST_INCIDENTS:
        return ()
    hits = attempts[events.rows, ["nodelist", "nodes"]].with_columns(incident=events.incident)
    # Attempts of one incident on the same nodes count once.
    seen = _by_node(hits.unique(["nodelist", "incident"]).with_columns(value=pl.lit(1.0)))
    seen = seen.filter(pl.col("value") >= _FEWEST_INCIDENTS).rename({"value": "incidents"})
    if seen.is_empty():
        return ()
    thinned = expected.thinned
    due = _by_node(attempts[thinned.rows, ["nodelist", "nodes"]].with_columns(value=thinned.due))
    # Where the attempts were sampled, each node gets the benefit of one more draw.
    slack = max(thinned.one_draw, 1e-9)
    suspects = seen.join(due, on="node", how="left").with_columns(
        pl.col("value").fill_null(0) + slack
    )
    chance = gammainc(suspects["incidents"].to_numpy(), suspects["value"].to_numpy())
    bad = suspects.filter(
        pl.Series(chance * len(due) < SIGNIFICANCE),
        pl.col("incidents") >= FAR_MORE * pl.col("value"),
    ).sort(-pl.col("incidents"), "node")
    return tuple(
        BadNode(node=name, incidents=int(count), expected=share)
        for name, count, share in bad.rows()
    )


def _by_node(lists: pl.DataFrame) -> pl.DataFrame:
    """The sum of `value` over the lists that hold each node."""
    distinct = lists.group_by("nodelist").agg(pl.sum("value"), pl.max("nodes").fill_null(1))
    part = (pl.col("nodes").cast(pl.Float64).cum_sum() // _NAMES_AT_ONCE).alias("part")
    sums = [
        hostlist.expand(some.select("nodelist", "value")).group_by("node").agg(pl.sum("value"))
        for _, some in distinct.group_by(part)
    ]
    return pl.concat(sums).group_by("node").agg(pl.sum("value"))
