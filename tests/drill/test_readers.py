"""Each preset, on lines in its trainer's own form. tests/drill/stock.py runs the real ones."""

import json

import pytest

import checkpace
from checkpace._drill.watching.readers import Epochs, preset_reader
from checkpace._drill.watching.tail import Tail
from tests.support.drills import not_passed, script

MEGATRON = (
    " [2026-03-30 10:19:42] iteration {step:8d}/{step:8d} | consumed samples:         4096 | "
    "learning rate: 7.500000E-08 | global batch size:  1024 | lm loss: {loss:.6E} | loss scale: 1.0"
)
TITAN = "[rank0]:[titan] INFO - \x1b[31mstep: {step:2}  \x1b[32mloss: {loss:8.5f}  \x1b[33mtps: 52"


@pytest.mark.parametrize(
    ("preset", "line", "saved"),
    [
        ("megatron", MEGATRON, "  successfully saved checkpoint from iteration {step:7d} to ckpt"),
        ("torchtitan", TITAN, "INFO - Finished saving the checkpoint in 0.04 seconds."),
    ],
)
def test_a_preset_is_found_with_its_saves(preset, line, saved):
    receipt = checkpace.drill(script("toy", f"--line={line}", f"--saved={saved}", "older"), kills=1)
    assert (receipt.reference.progress, receipt.reference.deterministic) == (preset, True)
    assert "an older checkpoint" in not_passed(receipt)["resume"]


def read(preset, text, folder, memory=None):
    tail, reader = Tail(folder / "log"), preset_reader(preset, memory or Epochs())
    (folder / "log").write_text(text, encoding="utf-8")
    for line, at in tail.lines(0, last=True):
        reader.read_line(line, at)
    (folder / "log").unlink()
    return reader


def test_the_trainers_bar_among_others(tmp_path):
    text = (
        "Map: 100%|██| 9/9 [00:00<00:00]\n  0%|  | 0/6 [00:00<?, ?it/s]\r 17%|█ | 1/6 [00:00]\r"
        " 33%|█ | 2/6 [00:00<00:00]\r{'loss': '1.054', 'grad_norm': '1.9', 'epoch': '0.04'}\n"
        " 33%|█ | 2/6 [00:00<00:00]\r  0%|  | 0/40 [00:00<?]\r 99%|██| 39/40 [00:00<00:00]\r"
        "{'eval_loss': 3.0, 'epoch': 0.04}\n 50%|█ | 3/6 [00:00<00:00]"
    )
    steps = read("trainer", text, tmp_path).steps
    assert (list(steps.seen), steps.losses) == ([1, 2, 3], {2: [1.054]})


def test_the_trainer_with_no_bar(tmp_path):
    reader = read("trainer", "{'loss': 2.5, 'epoch': 0.03}\n{'loss': 2, 'epoch': 0.07}\n", tmp_path)
    state = {"global_step": 300, "epoch": 1.0, "logging_steps": 10}
    (tmp_path / "state").write_text(json.dumps(state))
    reader.read_saved_file(tmp_path / "state")
    assert reader.steps.losses == {10: [2.5], 20: [2]}


@pytest.mark.parametrize(
    "state",
    ['{"global_step": 3, "epoch": 1, "logging_steps": Infinity}', '{"epoch": NaN}', "[" * 5000],
    ids=range(3),
)
def test_a_trainers_state_that_makes_no_sense_places_no_step(tmp_path, state):
    reader = read("trainer", "{'loss': 2.5, 'epoch': 0.03}\n", tmp_path)
    (tmp_path / "state").write_text(state)
    reader.read_saved_file(tmp_path / "state")
    assert not reader.steps.seen


@pytest.mark.parametrize("epoch", ["nan", "1e999"])
def test_an_epoch_that_gives_no_step(tmp_path, epoch):
    with pytest.raises(checkpace.InputError, match="gives no step"):
        read("trainer", f"{{'loss': 2, 'epoch': {epoch}}}", tmp_path, Epochs(steps_per_epoch=10))


@pytest.mark.parametrize(("preset", "bar"), [("trainer", "5%|"), ("lightning", "Epoch 0: 5%|")])
def test_thousands_of_digits_are_no_step(tmp_path, preset, bar):
    text = f"{bar} | 1/9 [00:00]\n{bar} | {'7' * 5000}/9 [00:00]"
    assert list(read(preset, text, tmp_path).steps.seen) == [1]


def test_lightning_counts_over_epochs_and_through_a_resume(tmp_path):
    memory = Epochs()
    rich = "Epoch 0/2  ━━━╺━ {}/3 0:00:00 • 0:00:01 29it/s val/loss: 9 train_loss: {}\r"
    tqdm = "Epoch {}:  50%|█ | {}/3 [00:00<00:00, 30.19it/s, v_num=0, train_loss={}]\r"
    text = "".join(rich.format(n, n) for n in range(4)) + tqdm.format(1, 0, 3)
    text += "".join(tqdm.format(1, n, loss) for n in (1, 2, 3) for loss in (n + 2, n + 3))
    assert read("lightning", text, tmp_path, memory).steps.losses == {n: [n] for n in range(1, 7)}
    text = "Training: |  | 3/? [00:00<00:00, 88it/s, train_loss=3]\r" + tqdm.format(1, 1, 4)
    assert read("lightning", text, tmp_path, memory).steps.losses == {3: [3], 4: [4]}


@pytest.mark.slow
@pytest.mark.long
def test_a_stock_trainer():
    receipt = checkpace.drill(script("stock"), kills=1)
    assert (receipt.reference.progress, receipt.reference.last_step) == ("trainer", 150)
    assert (receipt.reference.deterministic, receipt.recoveries[0].saved_step % 15) == (True, 0)
    # It resumes from the highest folder, complete or not.
    assert receipt.passed is not receipt.recoveries[0].in_save
