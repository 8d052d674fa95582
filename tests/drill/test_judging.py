"""Real scripts, really killed: the sound ones pass, and each planted fault is named."""

import pytest

import checkpace
from tests.support import jobs
from tests.support.drills import FAULTS, NOTICE, SAVED, codes, looped, not_passed, toy


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (each[0] is looped))
        for name, each in FAULTS.items()
    ],
)
def test_a_planted_fault_is_named(name):
    drill, words, options, check, said = FAULTS[name]
    receipt = drill(words, **options)
    failed = not_passed(receipt)
    assert (receipt.passed, receipt.verdict) == (False, "failed")
    assert said in failed[check]
    assert [each for each in failed if each.startswith("state.")] in ([], [check])


@pytest.mark.parametrize("saved", [SAVED, "saved", None])
def test_a_sound_script_passes(saved):
    receipt = toy(kills=2, saved=saved, damage=True, notice="sigterm", grace="5s")
    assert not_passed(receipt) == {}
    assert [e.name for e in receipt.checks] == [
        "resume",
        "losses",
        "damage",
        "notice",
        "notice_budget",
    ]
    in_save, other, damage, *notices = receipt.recoveries
    assert in_save.in_save
    for kill in (in_save, other):
        assert (kill.first_step % 7, kill.lost_steps) == (1, kill.at_step - kill.first_step + 1)
        assert kill.at_step >= 20
    assert 7 <= damage.lost_steps <= 14
    # Two files, of 0.02 s each.
    assert all(each.lost_steps == 0 and each.notice_s > 0.04 for each in notices)
    assert receipt.saves.added_s.median == pytest.approx(0.04, abs=0.03)
    assert (receipt.notices.share, receipt.notices.low) == (1, pytest.approx(0.342, abs=0.001))
    assert codes(receipt) - {"storage_in_memory"} == (set() if saved else {"saves_not_seen"})


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("--first 0", {}),
        ("--first 0 --show 3", {}),
        ("saves_first --first 0 --saved saved:{index}", {"saved": r"saved:(?P<step>\d+)"}),
        ("saves_first", {"saved": "saved"}),
        ("shows_first banner history --show 4", {}),
        ("--every 1 --steps 12", {}),
        ("--show 4 --every 10", {"kills": 3, "saved": None}),
    ],
)
def test_other_ways_of_counting_raise_no_alarm(words, options):
    assert not_passed(toy(words, **options)) == {}


@pytest.mark.parametrize(
    ("words", "options", "check", "said"),
    [
        ("optimizer", {}, "losses", "look at the optimizer and the scheduler"),
        ("scheduler", {}, "losses", "look at the optimizer and the scheduler"),
        ("rng", {}, "losses", "the RNG and the data position"),
        ("data", {"saved": None}, "losses", "the RNG and the data position"),
        ("repeats", {}, "resume", "a step is done twice"),
        ("skips", {"saved": None}, "losses", "their step is off by one"),
        ("quits", {}, "resume", "short of 40"),
        ("only_a_note --show 7", NOTICE | {"saved": None}, "notice", "no save"),
        ("older", {}, "resume", "an older checkpoint was used"),
        ("from_zero", {"saved": None}, "resume", "save in the run's first half"),
        ("in_place", {"saved": None}, "resume", "overwritten in place"),
        ("hangs", {"timeout": "2s"}, "resume", "hung before its first step"),
        ("trusting", {"kills": 0, "damage": True}, "damage", "still went on from that"),
        ("no_fallback", {"kills": 0, "damage": True}, "damage", "ended with status 1"),
        ("deaf", NOTICE, "notice", "was ended by signal 15"),
        ("ignores", NOTICE, "notice", "training went on with no save"),
        ("ignores", NOTICE | {"saved": None}, "notice", "training went on with no save"),
        ("data --noise 0.001", {}, "losses", "beyond the script's noise"),
    ],
)
def test_faults_in_a_script_without_a_ledger(words, options, check, said):
    assert said in not_passed(toy(words, **options))[check]


@pytest.mark.parametrize("words", ["", "grows"])
def test_an_overwrite_too_quick_to_hit_does_not_pass(words):
    detail, *_ = not_passed(toy(f"in_place {words} --write 0 --pace 0.01")).values()
    assert "overwritten in place" in detail


def test_noise_is_measured_and_allowed_for():
    receipt = toy("--noise 0.001")
    assert (receipt.passed, receipt.reference.deterministic) == (True, False)
    # The difference of two draws, and the largest of several such pairs.
    assert 0.001 < receipt.reference.noise < 0.0025


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("optimizer --noise 5", {}),
        ("", {"progress": r"^step (?P<step>\d+)"}),
        ("--line step:{step},loss=nan", {}),
        ("--line step:{step},loss=1", {}),
    ],
)
def test_where_nothing_can_be_told_it_is_inconclusive(words, options):
    receipt = toy(words, **options)
    assert [(e.name, e.passed) for e in receipt.checks] == [("resume", True), ("losses", None)]
    assert (receipt.passed, receipt.verdict) == (False, "inconclusive")


def test_the_restore_time_runs_through_the_first_step():
    """The script shows every fourth step, and the steps that it does not show are taken off."""
    receipt = toy("--pace 0.06 --start 0.4 --steps 16 --every 4 --show 4")
    assert 0.44 < receipt.restore_s < receipt.reference.start_s - 0.06


@pytest.mark.slow
@pytest.mark.long
def test_an_example_on_two_ranks_passes_and_feeds_a_plan(tmp_path):
    command = [jobs.EXAMPLES / "launch.sh", *jobs.python(2), jobs.EXAMPLES / "plain_loop.py"]
    receipt = checkpace.drill(
        [*command, "{dir}", "--every=1h", "--workers=1"], steps=80, kills=1, notice="USR1"
    )
    assert not_passed(receipt) == {}
    parts = ["model", "optimizer", "scheduler", "rng", "data_position"]
    assert [e.name for e in receipt.checks][2:-2] == [f"state.{each}" for each in parts]
    assert (receipt.reference.ranks, receipt.budget.chain[0].source) == (2, "torchrun")
    assert receipt.budget.agreement_s > 0
    assert codes(receipt) - {"storage_in_memory", "no_kill_in_save"} == {"saves_forced"}
    receipt.save(tmp_path / "receipt.json")
    plan = checkpace.plan(mtbf="8h", costs=tmp_path / "receipt.json")
    assert plan.inputs.lag_s == receipt.saves.lag_s.median
