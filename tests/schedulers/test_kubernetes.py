import json

import pytest

import checkpace
from checkpace import InputError
from tests.support.listings import period, pod
from tests.support.logs import attempts, codes, read


@pytest.fixture
def listing(write):
    return lambda *pods: write(json.dumps({"kind": "List", "items": pods}, indent=2))


@pytest.mark.parametrize(
    ("code", "disruption", "end"),
    [
        (0, None, "completed"),
        (1, None, "crash"),
        (137, "PreemptionByScheduler", "preemption"),
        (137, "EvictionByEvictionAPI", "preemption"),
        (0, "TerminationByKubelet", "preemption"),
        (137, "DeletionByTaintManager", "hardware"),
        (137, "DeletionByPodGC", "hardware"),
    ],
)
def test_causes(listing, code, disruption, end):
    assert attempts(listing(pod("a", 0, 60, code, disruption))) == [(end, 3600, 8, 1)]


def test_a_jobs_pods_are_one_attempt_with_the_cause_of_the_first_loss(listing):
    path = listing(
        pod("a", 0, 60, 137, "PreemptionByScheduler"),
        pod("b", 0, 61, 1),
        pod("c", 70, 100),
        pod("d", 70, 100),
        pod("e", 0, 10, job="other"),
    )
    assert attempts(path) == [
        ("completed", 1800, 16, 2),
        ("completed", 600, 8, 1),
        ("preemption", 3600, 16, 2),
    ]
    fit = checkpace.fit(path, by="team")
    assert fit.downtime_s == 600
    assert fit.segments[0].labels == {"team": "vision"}
    assert "pods_missing" in codes(fit)


def test_restarts_in_place(listing):
    path = listing(pod("a", 40, 60, restartCount=3, lastState=period(0, 30, 137, "OOMKilled")))
    assert attempts(path) == [("completed", 1200, 8, 1), ("crash", 1800, 8, 1)]
    assert "restarts_missing" in codes(read(path))


def test_listings_join_pod_by_pod(listing):
    early = listing(pod("a", 0, None), pod("b", 0, None))
    middle = listing(pod("a", 0, 60, 137, "DeletionByTaintManager"), pod("b", 0, None))
    late = listing(pod("b", 0, 62, 1))
    assert attempts(early, middle, late) == [("hardware", 3600, 16, 2)]


def test_an_unknown_disruption_is_not_guessed(listing):
    path = listing(pod("a", 0, 60, 137, "EvictionByGhost"), pod("b", 0, 60, 1))
    with pytest.raises(InputError, match="unknown state 'EvictionByGhost'"):
        read(path)
    assert attempts(path, treat="EvictionByGhost=hardware") == [("hardware", 3600, 16, 2)]


def test_a_bad_pod_is_named(listing):
    with pytest.raises(InputError, match=r"pod 2.*metadata"):
        read(listing(pod("a", 0, 1), {"kind": "Pod"}))


def test_pods_that_take_turns_count_their_own_time(listing):
    path = listing(*(pod(f"p{i}", 50 * i, 50 * i + 60) for i in range(10)))
    assert checkpace.fit(path).causes["hardware"].per_gpu.exposure_s == pytest.approx(
        80 * 3600, 1e-4
    )


def test_a_pod_that_vanishes_is_reported(listing, write):
    early, late = listing(pod("a", 0, None), pod("x", 0, 30, job="x")), listing(pod("b", 40, 90))
    assert "pods_vanished" in codes(read(early, late))
    appended = write(f"{early.read_text()}\n{late.read_text()}\n")
    assert ("preemption", 2400, 8, 1) in attempts(appended, treat="Vanished=preemption")


def test_a_service_is_not_exposure(listing):
    service = pod("dns", 0, None)
    service["metadata"] = {"name": "dns", "ownerReferences": [{"kind": "ReplicaSet", "name": "d"}]}
    service["spec"]["containers"] = [{"name": "main"}]
    assert attempts(listing(service, pod("a", 0, 60, 1))) == [("crash", 3600, 8, 1)]


def test_a_vanished_pod_lasts_until_its_replacement(listing):
    listings = listing(pod("a", 0, None)), listing(pod("a", 0, None)), listing(pod("b", 300, 360))
    assert attempts(*listings) == [("censored", 18000, 8, 1), ("completed", 3600, 8, 1)]
    assert "pods_vanished" in codes(read(listings[0], listing()))
