"""Join the ranks of a job in a tree, so that no rank talks to more than a few others.

One gloo group of all the ranks would connect each to every other. Here a rank is in at most two
small groups: one with its parent and its siblings, and one with its children. A message reaches
rank 0 in a number of hops that grows with the logarithm of the ranks: five for 16,384.
"""

from collections.abc import Sequence
from itertools import pairwise

from checkpace._distributed import gloo

FAN_OUT = 8


def branches(subtree: range) -> list[range]:
    """Divide a subtree among the children of its first rank. Each child is its branch's first.

    A subtree is a run of ranks, so results that are merged on the way up stay in rank order.
    """
    below = subtree[1:]
    count = min(FAN_OUT, len(below))
    ends = [len(below) * number // max(count, 1) for number in range(count + 1)]
    return [below[start:end] for start, end in pairwise(ends)]


def subtrees_above(rank: int, size: int) -> list[range]:
    """List the subtrees that hold a rank, from the whole job down to the rank's own."""
    path = [range(size)]
    while path[-1].start != rank:
        path.append(next(branch for branch in branches(path[-1]) if rank in branch))
    return path


class Tree:
    """One rank's connections to its parent and its children. Every rank makes one together.

    Its calls raise RuntimeError once a neighbour has ended, hung up or taken too long.
    """

    def __init__(self, meeting: gloo.Meeting) -> None:
        self.meeting = meeting
        self.rank, self.size = meeting.rank, meeting.size
        *above, mine = subtrees_above(self.rank, self.size)
        self.branches = branches(mine)
        self._up = self._join(above[-1]) if above else None
        self._down = self._join(mine) if self.branches else None

    def send_up(self, data: bytes) -> None:
        assert self._up
        self._up.send_bytes(0, data)

    def receive_from_children(self) -> list[bytearray]:
        """Wait for a message from each child, and return them in rank order."""
        if not self._down:
            return []
        return [self._down.receive_bytes(child) for child in range(1, self._down.size)]

    def send_down(self, messages: Sequence[bytes | bytearray]) -> None:
        """Send each child its message."""
        for child, data in enumerate(messages, start=1):
            assert self._down
            self._down.send_bytes(child, data)

    def receive_from_parent(self) -> bytearray:
        assert self._up
        return self._up.receive_bytes(0)

    def hang_up(self) -> None:
        """End every wait on these connections, here and at the other end."""
        for group in (self._up, self._down):
            if group:
                group.hang_up()

    def _join(self, subtree: range) -> gloo.RankGroup:
        """Connect to the group of a subtree's first rank and its children."""
        family = [subtree.start, *(branch.start for branch in branches(subtree))]
        return self.meeting.group(f"under-{subtree.start}", family)
