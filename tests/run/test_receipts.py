"""Every resume checks itself, and a run says what is happening."""

import random
import time

import pytest
import torch
from torch.utils.data import DataLoader

import checkpace
from checkpace import Run
from tests.support.jobs import records


def launch(folder, until, *, crash=False, fault=None, **options):
    """Train to step `until`. With `crash`, the steps since the last paced save are lost."""
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    loader = DataLoader(torch.randn(64, 4), 4, shuffle=True)
    state = {"model": model, "optimizer": optimizer}
    with Run(folder, state, every="20 steps", **options) as run:
        if fault == "weights":
            torch.nn.init.constant_(model.weight, 3)
        if fault == "rate":
            optimizer.param_groups[0]["lr"] = 0.04
        if fault == "noise":
            model.bias.data *= 1 + 1e-5
        for step, batch in run.batches(loader, steps=1000 if crash else until):
            if step > until:
                break
            loss = (model(batch) - 1).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.record(loss=loss)
    return run


@pytest.mark.parametrize(
    ("crash", "fault", "verdict", "detail"),
    [
        (
            True,
            None,
            "same",
            "3 steps it repeated the last attempt's batch, learning rate and loss",
        ),
        (True, "noise", "close", "the loss to within 2%"),
        (True, "rate", "differs", "Step 21 has another learning rate"),
        (True, "weights", "differs", "Step 21 has another loss"),
        (False, None, "plausible", "before the save"),
        (False, "weights", "implausible", "before the save"),
    ],
)
def test_the_receipt_of_a_resume(tmp_path, crash, fault, verdict, detail):
    launch(tmp_path, 27, crash=crash)
    run = launch(tmp_path, 35, fault=fault)
    [receipt] = records(tmp_path / "ledger", "resumed")
    assert (receipt["step"], receipt["verdict"]) == (20 if crash else 27, verdict)
    assert detail in receipt["detail"]
    warned = [finding.code for finding in run.findings] == ["resume_differs"]
    assert warned == (verdict in ("differs", "implausible"))
    review = checkpace.review(tmp_path)
    assert [attempt.resume and attempt.resume.verdict for attempt in review.attempts] == [
        None,
        verdict,
    ]
    assert ("resume_in_doubt" in [finding.code for finding in review.findings]) == warned
    assert "Of 1 resume, 1 " in checkpace.report(review)


def test_a_second_resume_is_compared_with_the_first(tmp_path):
    launch(tmp_path, 27)
    launch(tmp_path, 29, crash=True)
    launch(tmp_path, 35)
    receipts = records(tmp_path / "ledger", "resumed")
    assert [(found["verdict"], found["repeated_steps"]) for found in receipts] == [
        ("plausible", 0),
        ("same", 2),
    ]


def test_noisy_losses_raise_no_false_alarm(tmp_path):
    dice = random.Random(0)
    for launches in range(1, 31):
        with checkpace.Pacer(every="25 steps", ledger=tmp_path, quiet=True) as pacer:
            start = 25 * (launches - 1)
            pacer.restored(start or None)
            for step in range(start + 1, start + 26):
                pacer.record(loss=dice.lognormvariate(0, 1))
                if pacer.should_save(step):
                    with pacer.saving(step):
                        pass
    assert [found["verdict"] for found in records(tmp_path, "resumed")] == ["plausible"] * 29


def test_rank_0_says_how_it_starts_and_that_it_saves(tmp_path, capsys):
    launch(tmp_path, 70)
    started, saved = capsys.readouterr().err.splitlines()
    assert (
        started == f"checkpace: Starting a new run in {tmp_path}. Saving every 20 steps, as asked."
    )
    assert saved.startswith("checkpace: Step 20 is safe (")
    launch(tmp_path, 71)
    assert f"checkpace: Resumed step 70 from {tmp_path}, loaded in" in capsys.readouterr().err
    launch(tmp_path, 72, quiet=True)
    assert capsys.readouterr() == ("", "")


def test_a_measured_cost_sets_the_interval_aloud(tmp_path, capsys):
    with checkpace.Pacer(mtbf="8h") as pacer:
        for step in range(1, 9):
            if pacer.should_save(step):
                with pacer.saving(step):
                    time.sleep(0.01)
    lines = capsys.readouterr().err.splitlines()
    assert "An early save will measure its cost" in lines[0]
    assert lines[-1].startswith("checkpace: Now saving every ")
    assert pacer.status.metrics()["checkpace/interval_s"] == pacer.interval_s


def test_the_goodput_goes_on_from_the_restored_save(tmp_path):
    with Run(tmp_path, {}, every="1h") as run:
        for _ in run.steps(4):
            time.sleep(0.05)
        assert (run.status.durable_step, run.status.at_risk_s) == (4, 0)
    with Run(tmp_path, {}, every="1h") as run:
        for step in run.steps(7):
            time.sleep(0.05)
            if step == 7:
                status = run.status
    first, second = records(tmp_path / "ledger", "saving")
    assert status.durable_step == 4
    assert status.at_risk_s >= 0.15
    assert second["trained_s"] >= first["trained_s"] + 0.15 >= 0.35
    elapsed_s = second["time_s"] - records(tmp_path / "ledger", "launch")[0]["process_start_s"]
    assert status.goodput == pytest.approx(second["trained_s"] / elapsed_s, rel=0.3)
