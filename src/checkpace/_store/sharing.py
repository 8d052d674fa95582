"""Read a block once for a whole node, where several of its ranks need it.

In a folder the page cache does that. From a bucket, the ranks take turns to fetch such blocks, and
pass them on to each other. A rank checks a block that it is handed as it would one that it had
read, so a neighbour's failure can never put wrong bytes into its state.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from checkpace._core.threads import in_parallel
from checkpace._distributed.gloo import RankGroup
from checkpace._store.manifest import BLOCK_BYTES
from checkpace._store.memory import Buffer
from checkpace._store.reader import Block, CheckpointReader, UseBlock

_LANES = 8
"""The threads that each rank fetches and passes blocks on. It has two blocks' memory for each."""


class Round(NamedTuple):
    """Blocks that the same ranks need. The Nth of those ranks fetches the Nth block."""

    ranks: tuple[int, ...]
    blocks: list[Block]


def plan_rounds(node: RankGroup, needed: Collection[Block]) -> list[Round]:
    """Find the blocks that several of a node's ranks need. They all call this together."""
    if node.rank != 0:
        node.send_bytes(0, msgspec.msgpack.encode(list(needed)))
        return msgspec.msgpack.decode(node.receive_bytes(0), type=list[Round])
    needs = [needed]
    for peer in range(1, node.size):
        needs.append(msgspec.msgpack.decode(node.receive_bytes(peer), type=list[Block]))
    rounds = _rounds(needs)
    message = msgspec.msgpack.encode(rounds)
    for peer in range(1, node.size):
        node.send_bytes(peer, message)
    return rounds


def _rounds(needs: Sequence[Collection[Block]]) -> list[Round]:
    ranks_of: dict[Block, list[int]] = defaultdict(list)
    for rank, blocks in enumerate(needs):
        for block in blocks:
            ranks_of[block].append(rank)
    rounds: list[Round] = []
    last: dict[tuple[int, ...], Round] = {}
    for block in sorted(ranks_of):
        ranks = tuple(ranks_of[block])
        if len(ranks) == 1:
            continue
        if ranks not in last or len(last[ranks].blocks) == len(ranks):
            last[ranks] = Round(ranks, [])
            rounds.append(last[ranks])
        last[ranks].blocks.append(block)
    return rounds


class SharedRead:
    """One rank's part in reading the rounds. All the ranks of its node run one together."""

    def __init__(self, node: RankGroup, reader: CheckpointReader, use: UseBlock) -> None:
        self._node, self._reader, self._use = node, reader, use
        self._used: set[Block] = set()
        self._errors: list[Exception] = []

    def run(self, rounds: Sequence[Round]) -> set[Block]:
        """Return the blocks that were used. The rank must read any others by itself."""
        rank = self._node.rank
        if self._reader.has_page_cache:
            blocks = {block for ranks, blocks in rounds if rank in ranks for block in blocks}
            self._reader.read(blocks, self._use, cached=True)
            return blocks
        try:
            in_parallel(lambda lane: self._run_lane(lane, rounds), range(_LANES), _LANES)
        finally:
            self._reader.done_reading()
        if self._errors:
            raise self._errors[0]
        return self._used

    def _run_lane(self, lane: int, rounds: Sequence[Round]) -> None:
        """Take every Nth round. Each rank takes them in the same order, so none can deadlock."""
        spare = Buffer(BLOCK_BYTES)
        try:
            for ranks, blocks in rounds[lane::_LANES]:
                if self._node.rank in ranks:
                    self._exchange(Round(ranks, blocks), lane, spare)
        except BaseException:
            # A neighbour has gone. The other lanes and ranks must not wait for this one.
            self._node.hang_up()
            raise

    def _exchange(self, turn: Round, lane: int, spare: Buffer) -> None:
        node = self._node
        fetchers = dict(zip(turn.ranks, turn.blocks, strict=False))
        # After an error a rank still sends and receives, as the others are waiting for it. What it
        # sends then fails their check.
        fetched = self._fetch(fetchers[node.rank]) if node.rank in fetchers else None
        for fetcher, block in fetchers.items():
            size = self._reader.block_bytes(block)
            if fetcher == node.rank:
                for peer in turn.ranks:
                    if peer != fetcher:
                        node.send(peer, (fetched or spare).view[:size], lane)
            else:
                node.receive(fetcher, spare.view[:size], lane)
                if self._reader.is_intact(block, spare):
                    self._take(block, spare)
        if fetched:
            self._take(fetchers[node.rank], fetched)

    def _fetch(self, block: Block) -> Buffer | None:
        if not self._errors:
            try:
                return self._reader.fetch(block)
            except Exception as error:
                self._errors.append(error)
        return None

    def _take(self, block: Block, buffer: Buffer) -> None:
        if not self._errors:
            try:
                self._use(block, buffer)
                self._used.add(block)
            except Exception as error:
                self._errors.append(error)
