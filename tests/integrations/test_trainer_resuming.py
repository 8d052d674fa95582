"""What a resumed Trainer keeps besides its data: evaluations, decisions to stop, and more."""

import json
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

from checkpace import InputError, RestoreError
from checkpace.integrations._trainer import evaluations
from checkpace.integrations.transformers import CheckpaceCallback
from tests.support.hf_trainer import (
    Regressor,
    Samples,
    Script,
    Stream,
    assert_same_run,
    kill,
    notice,
    saved_steps,
)
from tests.support.jobs import records

pytestmark = pytest.mark.slow
BY_LOSS = {"metric_for_best_model": "loss"}
NEVER_BETTER = 1e9
"""With this threshold, every evaluation after the first uses up some patience."""
EVERY_2_STEPS = {"eval_strategy": "steps", "eval_steps": 2}


def assert_resumes(script, folder, *places):
    """Give a notice at each place, and compare the result with the stock Trainer's whole run."""
    stock = script.stock(folder / "stock")
    for place in places:
        assert script.launch(folder / "run", at=place).output is None
    resumed = script.launch(folder / "run")
    assert_same_run(resumed, stock)
    return stock, resumed


# Evaluations


@pytest.mark.parametrize("step", [4, 12])
def test_an_evaluation_that_a_notice_displaced_runs_after_the_resume(tmp_path, step):
    script = Script({"eval_strategy": "epoch", "eval_on_start": True})
    stock = script.stock(tmp_path / "stock")
    first = script.launch(tmp_path / "run", at=("train", step))
    assert first.events[-1][:2] == ("train", step)
    second = script.launch(tmp_path / "run")
    assert first.events + second.events == stock.events
    assert_same_run(second, stock)
    assert script.launch(tmp_path / "run").events == []


def test_a_notice_in_an_evaluation_saves_after_one_batch(tmp_path):
    two_sets = {"eval_dataset": {"a": Samples(4), "b": Samples(40, augment=True)}}
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
    script = Script(
        EVERY_2_STEPS | plateau | {"metric_for_best_model": "a_loss", "greater_is_better": True},
        callbacks=lambda: [EarlyStoppingCallback(4)],
        more=lambda model: two_sets,
    )
    first = script.launch(tmp_path / "run", at=("evaluate", 4, 3))
    assert [event[:2] for event in first.events].count(("evaluate", 4)) == 4
    assert saved_steps(tmp_path / "run") == [4]
    assert_resumes(script, tmp_path)


def test_a_notice_ends_the_computing_of_metrics(tmp_path):
    def slow_metrics(predictions):
        notice()
        time.sleep(60)

    slow = Script(EVERY_2_STEPS, more=lambda model: {"compute_metrics": slow_metrics})
    began = time.monotonic()
    assert slow.launch(tmp_path / "run").output is None
    assert time.monotonic() - began < 30
    assert saved_steps(tmp_path / "run") == [2]
    assert_resumes(Script(EVERY_2_STEPS), tmp_path)


class EvaluatesOtherWeights(Trainer):
    def evaluate(self, *args, **kwargs):
        weight = self.model.layers[0].weight
        trained, weight.data = weight.data, weight.data / 2
        metrics = super().evaluate(*args, **kwargs)
        weight.data = trained
        return metrics


def test_weights_that_are_swapped_in_for_an_evaluation_are_not_saved(tmp_path):
    assert_resumes(Script(EVERY_2_STEPS, kind=EvaluatesOtherWeights), tmp_path, ("evaluate", 4))


def test_an_evaluation_that_kept_a_notice_waiting_is_saved_before(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluations, "_LONGEST_WAIT_S", 0)
    script = Script(EVERY_2_STEPS, kind=EvaluatesOtherWeights)
    script.launch(tmp_path / "run", at=("evaluate", 4), do=kill)
    assert saved_steps(tmp_path / "run") == [4]
    assert_resumes(script, tmp_path)


def test_a_notice_ends_the_replay_of_a_stream(tmp_path):
    class Slow(Stream):
        def __iter__(self):
            notice()
            time.sleep(60)
            yield from super().__iter__()

    script = Script({"max_steps": 8}, Stream)
    script.launch(tmp_path / "run", at=("train", 2))
    began = time.monotonic()
    stopped = replace(script, data=Slow).launch(tmp_path / "run")
    assert (stopped.output, stopped.events) == (None, [])
    assert time.monotonic() - began < 30
    assert_resumes(script, tmp_path)


# Decisions to stop


class OwnPatience(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.best, self.waited = None, 0

    def on_evaluate(self, args, state, control, metrics, **_):
        if self.best is None or metrics["eval_loss"] < self.best - NEVER_BETTER:
            self.best, self.waited = np.float64(metrics["eval_loss"]), 0
        else:
            self.waited += 1
        control.should_training_stop |= bool(self.waited >= 3)


@pytest.mark.parametrize(
    ("stopper", "arguments"),
    [
        (lambda: EarlyStoppingCallback(3, NEVER_BETTER), {"save_strategy": "best"}),
        (
            lambda: EarlyStoppingCallback(3, NEVER_BETTER),
            {"save_strategy": "steps", "save_steps": 2},
        ),
        (
            lambda: EarlyStoppingCallback(3, NEVER_BETTER),
            {"save_strategy": "best", "restore_callback_states_from_checkpoint": True},
        ),
        (OwnPatience, {"save_strategy": "steps", "save_steps": 4}),
    ],
)
def test_early_stopping_keeps_its_count_and_its_decision(tmp_path, stopper, arguments):
    best = EVERY_2_STEPS | BY_LOSS | {"load_best_model_at_end": True}
    script = Script(best | arguments, callbacks=lambda: [stopper()], pacing={"every": "2 steps"})
    stock, _ = assert_resumes(script, tmp_path, ("train", 5), ("train", 6), ("evaluate", 8))
    assert stock.trainer.state.global_step == 8
    before = saved_steps(tmp_path / "run")
    again = script.launch(tmp_path / "run")
    assert (again.events, again.weights) == ([], stock.weights)
    assert saved_steps(tmp_path / "run") == before
    assert again.output.training_loss == pytest.approx(stock.output.training_loss)


def test_more_patience_lets_a_run_that_stopped_early_go_on(tmp_path, caplog):
    def launch(patience):
        callbacks = [EarlyStoppingCallback(patience, NEVER_BETTER)]
        script = Script(EVERY_2_STEPS | BY_LOSS, callbacks=lambda: callbacks)
        return script.launch(tmp_path).trainer.state.global_step

    assert (launch(1), launch(1)) == (4, 4)
    assert "stopped_early: A callback ended this run at step 4" in caplog.text
    assert launch(2) == 6


class StopAfter(TrainerCallback):
    def __init__(self, *, save=False, timed=False):
        self.steps, self.save = 0, save
        self.began = time.time() if timed else None

    def on_step_end(self, args, state, control, **_):
        self.steps += 1
        if self.steps == 5:
            control.should_training_stop = True
            control.should_save |= self.save


@pytest.mark.parametrize(
    ("how", "steps"),
    [({}, [5, 5, 5]), ({"save": True}, [5, 10, 12]), ({"timed": True}, [5, 10, 12])],
)
def test_a_callback_can_end_a_run_or_pause_it(tmp_path, how, steps):
    script = Script(callbacks=lambda: [StopAfter(**how)])
    launches = [script.launch(tmp_path / "run") for _ in steps]
    assert [launch.trainer.state.global_step for launch in launches] == steps
    if how:
        assert launches[-1].weights == Script().stock(tmp_path / "stock").weights


class ShortEpochs(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 3 == 0


def test_epochs_that_a_callback_cuts_short_stay_short(tmp_path):
    script = Script({"eval_strategy": "epoch"}, callbacks=lambda: [ShortEpochs()])
    assert_resumes(script, tmp_path, ("train", 3), ("train", 7))
    assert script.launch(tmp_path / "run").events == []


# State that the Trainer does not save


class Averaging(TrainerCallback):
    """It changes the optimizer as an epoch begins, and takes the average weights as one ends."""

    def on_train_begin(self, args, state, control, model, **_):
        self.model, self.updates = model, 0
        self.average = {name: weight.detach().clone() for name, weight in model.named_parameters()}

    def on_epoch_begin(self, args, state, control, optimizer, **_):
        optimizer.param_groups[0]["eps"] *= 100
        self.noise = torch.rand(()).item()

    def on_step_end(self, args, state, control, model, **_):
        self.updates += 1
        for name, weight in model.named_parameters():
            self.average[name].lerp_(weight.detach() * (1 + self.noise / 9), 1 / self.updates)

    def on_epoch_end(self, args, state, control, model, **_):
        model.load_state_dict(self.average)


@pytest.mark.parametrize("order", ["before", "after", "added later"])
def test_a_step_is_finished_before_it_is_saved_whatever_the_order(tmp_path, order):
    class Ordered(Script):
        def build(self, folder, callbacks=()):
            if order == "added later":
                trainer = super().build(folder)
                for callback in callbacks:
                    trainer.add_callback(callback)
                return trainer
            trainer = super().build(folder, callbacks)
            if order == "before":
                trainer.callback_handler.callbacks.reverse()
            return trainer

    script = Ordered(callbacks=lambda: [Averaging()])
    assert_resumes(script, tmp_path, ("train", 4), ("train", 6), ("train", 7))


class Counting(Regressor):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("drift", torch.zeros(()), persistent=False)
        self.layers[0].requires_grad_(False)

    def forward(self, x, labels):
        self.calls += 1
        self.drift += x.mean() / 100
        return super().forward(x + self.drift + self.calls / 10, labels)


class Unfreezing(TrainerCallback):
    def on_step_end(self, args, state, control, model, optimizer, **_):
        if state.global_step == 3:
            layer = model.layers[0].requires_grad_(True)
            optimizer.optimizer.add_param_group({"params": list(layer.parameters()), "lr": 0.01})


def test_counters_buffers_and_unfrozen_layers_are_kept(tmp_path):
    def own_optimizer(model):
        optimizer = torch.optim.AdamW(model.layers[2].parameters(), 0.05)
        return {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9))}

    script = Script(EVERY_2_STEPS, Samples, Counting, lambda: [Unfreezing()], more=own_optimizer)
    assert_resumes(script, tmp_path, ("train", 5), ("evaluate", 8, 1), ("train", 9))


UPTIME_S = time.monotonic()


class TwoOptimizers(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.critic, self.step, self.perplexity = nn.Linear(2, 1), 0, 0.5
        self.critics_optimizer = torch.optim.Adam(self.critic.parameters(), 0.1)

    def training_step(self, model, inputs, *more):
        self.step += 1
        # It is as large as a reading of the monotonic clock.
        self.perplexity = self.perplexity if self.step > 1 else UPTIME_S
        weight = 1 / self.step if self.perplexity > 1 else 0
        score = self.critic(inputs["x"]).square().mean() * weight
        self.critics_optimizer.zero_grad()
        score.backward()
        self.critics_optimizer.step()
        return super().training_step(model, inputs | {"x": inputs["x"] + score.item()}, *more)


def test_a_subclasss_second_model_and_optimizer_are_kept(tmp_path):
    assert_resumes(Script(kind=TwoOptimizers), tmp_path, ("train", 3), ("train", 6))


def test_what_trains_beside_a_peft_adapter_is_kept(tmp_path):
    def adapted():
        base = Regressor()
        base.layers.insert(1, nn.BatchNorm1d(8))
        model = get_peft_model(base, LoraConfig(r=2, target_modules=["layers.0"]))
        base.layers[3].requires_grad_(True)
        return model

    script = Script({"label_names": ["labels"]}, model=adapted)
    assert_resumes(script, tmp_path, ("train", 3), ("train", 6))


def test_a_schedule_that_computes_with_numpy_resumes(tmp_path):
    def schedule(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        return {"optimizers": (optimizer, LambdaLR(optimizer, lambda step: np.cos(step / 9)))}

    assert_resumes(Script(more=schedule), tmp_path, ("train", 3), ("train", 6))


# A state that cannot be saved


def tied():
    model = Regressor()
    model.again = model.layers[0]
    return model


class Unloadable(torch.optim.lr_scheduler.StepLR):
    def state_dict(self):
        return super().state_dict() | {"made_by": Unloadable}


def unloadable(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    return {"optimizers": (optimizer, Unloadable(optimizer, 2))}


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        (Script(model=tied), RuntimeError, "share memory"),
        (Script(more=unloadable), InputError, "scheduler's state_dict holds .*Unloadable"),
    ],
)
def test_a_state_that_cannot_be_saved_fails_within_the_first_steps(
    tmp_path, script, error, message
):
    trainer = script.build(tmp_path, [CheckpaceCallback(tmp_path, every="30m")])
    with pytest.raises(error, match=message):
        trainer.train()
    assert trainer.state.global_step == 3
    assert not list(tmp_path.glob("*trial*"))


def test_a_training_loop_of_another_shape_is_refused_at_launch(tmp_path):
    class OwnLoop(Trainer):
        def _inner_training_loop(self, batch_size, args, resume_from_checkpoint, **_):
            self.callback_handler.on_train_begin(args, self.state, self.control)

    with pytest.raises(InputError, match=r"use checkpace\.Pacer"):
        Script(kind=OwnLoop).launch(tmp_path)


# Checkpoints of the stock Trainer


@pytest.mark.parametrize("killed_in", [5, 7])
def test_the_stock_trainers_checkpoints_are_adopted(tmp_path, killed_in):
    script = Script({"save_strategy": "steps", "save_steps": 2, "eval_strategy": "epoch"})
    stock = script.stock(tmp_path / "stock")
    script.stock(tmp_path / "run", at=("train", killed_in))
    adopted = script.launch(tmp_path / "run", at=("train", killed_in))
    assert adopted.events[0][:2] == (("evaluate", 4) if killed_in == 5 else ("train", 7))
    assert script.launch(tmp_path / "run").weights == stock.weights
    assert (tmp_path / "run/checkpoint-2/optimizer.pt").exists()


def test_an_adopted_stream_goes_on_in_its_second_pass(tmp_path):
    script = Script({"save_strategy": "steps", "save_steps": 6, "max_steps": 9})
    script = replace(script, data=lambda: Stream(buffer=1))
    stock = script.stock(tmp_path / "stock")
    script.stock(tmp_path / "run", at=("train", 7))
    assert script.launch(tmp_path / "run").weights == stock.weights


def test_an_adopted_run_keeps_its_patience_and_stays_finished(tmp_path):
    arguments = EVERY_2_STEPS | BY_LOSS | {"save_strategy": "steps", "save_steps": 2}
    script = Script(arguments, callbacks=lambda: [EarlyStoppingCallback(3, NEVER_BETTER)])
    stock = script.stock(tmp_path / "stock")
    script.stock(tmp_path / "run", at=("train", 7))
    assert script.launch(tmp_path / "run").weights == stock.weights
    again = script.launch(tmp_path / "stock")
    assert (again.events, again.weights) == ([], stock.weights)


@pytest.mark.parametrize(
    "file", ["model.safetensors", "optimizer.pt", "rng_state.pth", "trainer_state.json"]
)
def test_a_stock_checkpoint_that_was_cut_short_is_passed_over(tmp_path, file, caplog):
    Script({"save_strategy": "steps", "save_steps": 2}).stock(tmp_path, at=("train", 5))
    path = tmp_path / "checkpoint-4" / file
    path.write_bytes(path.read_bytes()[:-9])
    callback = CheckpaceCallback(tmp_path, every="1h")
    assert callback.latest() == str(tmp_path / "checkpoint-2")
    assert f"{file} is cut short" in caplog.text
    (tmp_path / "checkpoint-2/scheduler.pt").unlink()
    with pytest.raises(RestoreError, match=r"scheduler\.pt is missing"):
        callback.latest()


def test_the_stock_trainer_resumes_from_the_callbacks_checkpoint(tmp_path):
    stock = Script().stock(tmp_path / "stock")
    Script().launch(tmp_path / "run", at=("train", 6))
    assert Script().stock(tmp_path / "run", resume=True).weights == stock.weights


# Saying what is happening


def test_each_resume_leaves_a_receipt(tmp_path):
    script = Script(pacing={"every": "5 steps"})
    script.launch(tmp_path / "run", at=("train", 9), do=kill)
    shutil.copytree(tmp_path / "run", tmp_path / "changed")
    script.launch(tmp_path / "run")
    (receipt,) = records(tmp_path / "run/ledger", "resumed")
    assert (receipt["step"], receipt["verdict"]) == (5, "same")
    assert "batch, learning rate and loss" in receipt["detail"]

    def with_more_dropout():
        model = Regressor()
        model.layers[1].p = 0.9
        return model

    replace(script, model=with_more_dropout).launch(tmp_path / "changed")
    assert records(tmp_path / "changed/ledger", "resumed")[0]["verdict"] == "differs"


def test_the_status_reaches_tensorboard_and_the_start_is_printed(tmp_path, capsys, monkeypatch):
    class Waiting(TrainerCallback):
        """Lets each save become durable before the next step."""

        def on_step_begin(self, args, state, control, **_):
            while len(records(tmp_path / "ledger", "saved")) < state.global_step // 2:
                time.sleep(0.01)

    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "board"))
    pacing = {"every": "2 steps"}
    script = Script({"report_to": ["tensorboard"]}, callbacks=lambda: [Waiting()], pacing=pacing)
    script.launch(tmp_path, at=("train", 4))
    assert "checkpace: Starting a new run" in capsys.readouterr().err
    script.launch(tmp_path)
    assert f"checkpace: Resumed step 4 from {tmp_path}/checkpoint-4" in capsys.readouterr().err

    events = EventAccumulator(str(tmp_path / "board")).Reload()
    durable = [
        (event.step, event.value) for event in events.Scalars("train/checkpace/durable_step")
    ]
    assert durable == [(3, 2), (6, 4), (9, 8), (12, 10)]
    for name in ("interval_s", "at_risk_s", "goodput"):
        assert events.Scalars(f"train/checkpace/{name}")[-1].value > 0
    history = json.loads((tmp_path / "checkpoint-12/trainer_state.json").read_text())["log_history"]
    assert "checkpace" not in str(history)
