"""The tree in which many ranks talk, over real gloo connections."""

import threading
from pathlib import Path

import pytest

from checkpace import InputError
from checkpace._distributed import agreement, tree
from checkpace._distributed.ranks import Lost, Ranks
from tests.support.threaded_ranks import on_threads


@pytest.fixture
def deep(monkeypatch):
    """Make twelve ranks a tree of four levels."""
    monkeypatch.setattr(tree, "FAN_OUT", 2)


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def join():
    return Ranks(distributed=True, timeout_s=60)


@pytest.mark.parametrize(("size", "hops"), [(1, 0), (9, 1), (10, 2), (585, 3), (16_384, 5)])
def test_each_rank_is_in_the_tree_once_and_near_the_root(size, hops):
    levels = [[range(size)]]
    while below := [branch for subtree in levels[-1] for branch in tree.branches(subtree)]:
        levels.append(below)
    assert sorted(subtree.start for level in levels for subtree in level) == list(range(size))
    assert len(levels) - 1 == hops
    assert tree.subtrees_above(levels[-1][-1].start, size)[-1] == levels[-1][-1]


@pytest.mark.slow
def test_a_rank_has_few_descriptors():
    size, all_joined = 40, threading.Barrier(40)

    def count(rank):
        ranks = join()
        all_joined.wait()
        return ranks.run_on_rank_0(lambda: descriptors())

    before = descriptors()
    # In one group of them all, each would have 39 connections.
    assert (on_threads(size, count)[0] - before) / size < 15


def test_results_and_failures_cross_every_level(deep):
    def fail_on(rank, failing):
        if rank in failing:
            raise OSError(f"from {rank}")

    def talk(rank):
        ranks = join()
        assert ranks.gather_and_broadcast(lambda: rank, tuple) == tuple(range(12))
        assert ranks.gather_and_scatter(lambda: rank, lambda got: got[::-1]) == 11 - rank
        assert ranks.reduce(lambda: rank, sum) == 66
        with pytest.raises(OSError, match="from 4"):
            ranks.run_on_all(lambda: fail_on(rank, (4, 11)))
        with pytest.raises(ZeroDivisionError):
            ranks.reduce(lambda: rank, lambda got: 1 // (got[0] - 6))
        ranks.doing = "restoring" if rank == 11 else "saving"
        with pytest.raises(InputError, match="Some ranks are restoring and some saving"):
            ranks.run_on_all(list)

    on_threads(12, talk)


@pytest.mark.parametrize("leaver", [0, 6, 11])
def test_every_rank_learns_that_one_has_left(deep, leaver):
    all_told = threading.Barrier(12, timeout=20)

    def talk(rank):
        ranks = join()
        ranks.run_on_all(list)
        if rank == leaver:
            ranks.close()
        else:
            with pytest.raises(Lost):
                ranks.run_on_all(list)
        all_told.wait()

    on_threads(12, talk)


def test_votes_are_not_waited_for_until_they_are_read(deep):
    others_began = threading.Barrier(12, timeout=20)

    def vote(rank):
        votes = agreement.connect(None, None)
        if rank == 7:
            others_began.wait()
        pending = votes.start([rank, -rank - 1])
        if rank != 7:
            others_began.wait()
        rounds = [list(pending()), list(votes.start([rank % 5])())]
        votes.close()
        return rounds

    assert on_threads(12, vote) == [[[11, -1], [4]]] * 12


def test_a_vote_that_one_rank_never_joins_leaves_no_thread(deep, monkeypatch):
    monkeypatch.setattr(agreement, "_CLOSING_S", 0.3)
    all_closed = threading.Barrier(12, timeout=20)

    def vote(rank):
        votes = agreement.connect(None, None)
        if rank != 7:
            pending = votes.start([rank])
            votes.close()
            with pytest.raises(RuntimeError):
                pending()
        all_closed.wait()

    on_threads(12, vote)


def test_a_vote_fails_at_once_when_a_rank_has_stopped_voting(deep):
    all_told = threading.Barrier(12, timeout=20)

    def vote(rank):
        votes = agreement.connect(None, None)
        votes.start([rank])()
        all_told.wait()
        if rank == 7:
            votes.close()
        else:
            with pytest.raises(RuntimeError):
                votes.start([rank])()
        all_told.wait()

    on_threads(12, vote)


def test_a_wrong_interface_is_named_with_the_remedy():
    with pytest.raises(InputError, match=r"interface absent0.*set GLOO_SOCKET_IFNAME on every"):
        on_threads(2, lambda rank: join(), interface="absent0")
