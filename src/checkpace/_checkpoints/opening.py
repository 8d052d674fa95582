"""Open a location for writing, in a way that disturbs no job that is running there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from checkpace._checkpoints import marks
from checkpace._checkpoints.layout import Layout
from checkpace._checkpoints.order import Generation
from checkpace._checkpoints.writer import check_shared, probe, take_generation
from checkpace._core.errors import InputError
from checkpace._distributed.environment import leads_a_machine
from checkpace._distributed.ranks import Ranks, explained


def open_for_writing(ranks: Ranks, shared: Layout, *more: Layout) -> Generation:
    """Take a generation, and check that every machine can write to the location `shared`."""

    def check(generation: Generation) -> None:
        check_shared(shared.location, generation)
        if leads_a_machine():
            probe(shared.location)

    remedy = (
        "For a bucket, give its s3:// or gs:// address, and not a mount of it. A Store that only "
        "looks takes read_only=True."
    )
    with opening([shared, *more], remedy, leads=ranks.rank == 0) as taken:
        taken.append(ranks.run_on_rank_0(lambda: take_generation(shared, *more)))
        ranks.run_on_all(lambda: check(taken[0]) if ranks.rank else None)
    return taken[0]


@contextmanager
def opening(layouts: Sequence[Layout], remedy: str, *, leads: bool) -> Iterator[list[Generation]]:
    """If the block fails, give back the generation that it appended, and explain an I/O error."""
    taken: list[Generation] = []
    try:
        yield taken
    except Exception as error:
        if taken and leads:
            for layout in layouts:
                with suppress(OSError):
                    layout.location.delete([marks.opened(taken[0])])
        if not isinstance(error, OSError):
            raise
        raise InputError(
            f"Cannot write checkpoints: {explained(error)}. A save has to write, rename and delete "
            f"files. Check the location and your access to it. {remedy}"
        ) from error
