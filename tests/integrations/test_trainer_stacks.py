"""Kill the examples for TRL and DeepSpeed, and compare the resumed run with the stock one."""

import os
import runpy
import signal
import sys
from dataclasses import dataclass

import pytest
import torch
from transformers import Trainer, TrainerCallback, set_seed

from checkpace.integrations import transformers as integration
from tests.support.hf_trainer import QUIET, saved_steps, tiny_language_model
from tests.support.jobs import EXAMPLES, records
from tests.support.processes import call
from tests.support.training import frozen

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


@dataclass
class SignalAt(TrainerCallback):
    """Signals the last rank inside a step's accumulation."""

    step: int
    number: int

    def on_substep_end(self, args, state, control, **_):
        if state.global_step + 1 == self.step and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), self.number)


class NoCallback(TrainerCallback):
    def __init__(self, *_, **__):
        pass

    def latest(self):
        return None


def run_example(name, folder, how):
    """Run an example in this process. `how` is "stock", "whole", or a signal's name and a step."""
    how, _, step = str(how).partition("@")
    if how == "stock":
        integration.CheckpaceCallback = NoCallback
    elif step:
        train = Trainer.train

        def signalled(trainer, *args, **kwargs):
            trainer.add_callback(SignalAt(int(step), signal.Signals[how]))
            return train(trainer, *args, **kwargs)

        Trainer.train = signalled
    sys.path.insert(0, str(EXAMPLES))
    sys.argv = [str(name), str(folder), "--steps=30", "--every=4 steps", "--workers=0"]
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def printed_weights(done):
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("weights "))
    return line


def assert_survives(name, tmp_path, ranks, *signals):
    folder = tmp_path / "run"
    stock = call(run_example, name, tmp_path / "stock", "stock", ranks=ranks)
    for how in signals:
        ended = call(run_example, name, folder, how, ranks=ranks, check=False)
        assert ended.returncode == (75 if "TERM" in how else -signal.SIGKILL), ended.stderr[-3000:]
    assert saved_steps(folder)[-1] in range(8, 30)
    resumed = call(run_example, name, folder, "whole", ranks=ranks)
    assert printed_weights(resumed) == printed_weights(stock)
    assert records(folder / "ledger", "resumed")[0]["verdict"] == "same"
    return folder


def test_trl_with_a_lora_adapter(tmp_path):
    folder = assert_survives("with_trl.py", tmp_path, None, "SIGKILL@11")
    assert (folder / "checkpoint-30/adapter_model.safetensors").exists()
    assert not torch.load(folder / "checkpoint-30/checkpace-rank-0.pt")["base_weights"]


def test_grpo_goes_on_with_the_completions_that_it_had_generated(tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def count_ones(completions, **_):
        return [float(text.count("1")) for text in completions]

    def train(folder, callbacks=(), resume=None):
        set_seed(0)
        model, tokenizer = tiny_language_model()
        shape = {"num_generations": 2, "per_device_train_batch_size": 2, "steps_per_generation": 4}
        arguments = GRPOConfig(
            str(folder),
            max_steps=6,
            learning_rate=0.01,
            gradient_accumulation_steps=2,
            max_completion_length=4,
            save_strategy="no",
            bf16=False,
            **shape | QUIET,
        )
        trainer = GRPOTrainer(
            model,
            count_ones,
            arguments,
            Dataset.from_dict({"prompt": list("12345671")}),
            processing_class=tokenizer,
            callbacks=list(callbacks),
        )
        trainer.train(resume_from_checkpoint=resume)
        return frozen(model)

    callback = integration.CheckpaceCallback(tmp_path / "run", every="1h", exit_on_notice=False)
    train(tmp_path / "run", [callback, SignalAt(3, signal.SIGTERM)])
    assert saved_steps(tmp_path / "run") == [3]
    assert train(tmp_path / "run", [callback], callback.latest()) == train(tmp_path / "stock")


def test_deepspeed_zero_2(tmp_path):
    folder = assert_survives("with_deepspeed.py", tmp_path, 2, "SIGKILL@11")
    assert len(list(folder.glob("checkpoint-30/global_step*/*optim_states.pt"))) == 2


@pytest.mark.long
def test_deepspeed_zero_3_with_a_notice_too(tmp_path, monkeypatch):
    monkeypatch.setenv("ZERO_STAGE", "3")
    assert_survives("with_deepspeed.py", tmp_path, 2, "SIGKILL@7", "SIGTERM@9")
