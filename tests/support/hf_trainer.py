"""A tiny script for Transformers' Trainer, which can be launched with or without the callback."""

import gc
import random
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import nn
from torch.utils.data import Dataset, IterableDataset, get_worker_info
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainingArguments,
    set_seed,
)

from checkpace.integrations.transformers import CheckpaceCallback
from tests.support.training import frozen

SAMPLES = 14
"""In batches of 2 with an accumulation of 2 that is 4 steps, of which the last has one batch."""
QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "dataloader_pin_memory": False}


def sample(number, noise=0.0):
    return {"x": torch.tensor([number, 1 + noise]), "labels": torch.tensor(number % 3 / 2)}


class Samples(Dataset):
    """With `augment`, each sample draws from all three of the process's generators."""

    def __init__(self, count=SAMPLES, *, augment=False):
        self.count, self.augment = count, augment

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        if not self.augment:
            return sample(number)
        noise = torch.rand(()).item() + random.random() + np.random.rand()  # noqa: NPY002
        return sample(number, noise)


class Stream(IterableDataset):
    """It has no length, and mixes its samples in a buffer with the process's generator."""

    def __init__(self, count=SAMPLES, buffer=4):
        self.count, self.buffer = count, buffer

    def __iter__(self):
        worker = get_worker_info()
        share = range(worker.id, self.count, worker.num_workers) if worker else range(self.count)
        waiting = []
        for number in share:
            waiting.append(number)
            if len(waiting) == self.buffer:
                yield sample(waiting.pop(random.randrange(self.buffer)))
        yield from map(sample, waiting)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.25), nn.Linear(8, 1))

    def forward(self, x, labels):
        predicted = self.layers(x / SAMPLES).squeeze(1)
        return {"loss": (predicted - labels).square().mean(), "logits": predicted}


def tiny_language_model():
    """Return a Llama with 8 tokens, and its tokenizer."""
    words = Tokenizer(WordLevel({str(token): token for token in range(8)}, unk_token="0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0")
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=8, num_attention_heads=1, **shape)), tokenizer


class Killed(BaseException):
    """Ends a launch with no save, as a kill does."""


def notice():
    signal.raise_signal(signal.SIGTERM)


def kill():
    raise Killed


@dataclass
class Launch:
    """What one launch did. An event is "train" or "evaluate", a step, and the batch's samples."""

    trainer: Trainer
    events: list = field(default_factory=list)
    output: object = None
    """What `train` returned, or None if it was interrupted."""

    @property
    def weights(self):
        return frozen(self.trainer.model)

    @property
    def history(self):
        """The Trainer's log, without the figures that depend on the clock."""
        timed = ("runtime", "per_second", "train_loss", "preparation_time")
        return [
            {name: value for name, value in entry.items() if not name.endswith(timed)}
            for entry in self.trainer.state.log_history
        ]

    def samples(self):
        return [n for kind, _, numbers in self.events if kind == "train" for n in numbers]


@dataclass
class Script:
    """Its fields that are functions make new objects for each launch, as a new process would."""

    arguments: dict = field(default_factory=dict)
    data: Callable = Samples
    model: Callable = Regressor
    callbacks: Callable = list
    kind: type = Trainer
    more: Callable = lambda model: {}
    pacing: dict = field(default_factory=lambda: {"every": "1h"})

    def build(self, folder, callbacks=()):
        set_seed(0)
        arguments = {
            "num_train_epochs": 3,
            "per_device_train_batch_size": 2,
            "per_device_eval_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "learning_rate": 0.05,
            "logging_steps": 3,
            "save_strategy": "no",
        }
        model = self.model()
        parts = {"train_dataset": self.data(), "eval_dataset": Samples(4)} | self.more(model)
        trainer = self.kind(
            model,
            TrainingArguments(str(folder), **arguments | QUIET | self.arguments),
            callbacks=[*callbacks, *self.callbacks()],
            **parts,
        )
        trainer.remove_callback(PrinterCallback)
        return trainer

    def stock(self, folder, *, at=None, do=kill, resume=None):
        """Launch it without the callback."""
        return _train(self.build(folder), resume, at, do)

    def launch(self, folder, *, at=None, do=notice):
        """Launch it with the callback. `do` is called in the first batch of the event `at`.

        That is ("train", N) while step N is taken, or ("evaluate", N) after it. A third number
        chooses a later batch.
        """
        set_seed(0)
        callback = CheckpaceCallback(Path(folder), **self.pacing)
        return _train(self.build(folder, [callback]), callback.latest(), at, do)


def _train(trainer, resume, at, do):
    launch = Launch(trainer)

    def note(model, _, inputs):
        step = trainer.state.global_step
        event = ("train", step + 1) if model.training else ("evaluate", step)
        earlier = sum(seen[:2] == event for seen in launch.events)
        launch.events.append((*event, inputs["x"][:, 0].int().tolist()))
        if at and at in (event, (*event, earlier)) and (len(at) == 3 or not earlier):
            do()

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    # Each call of train collects garbage, which would take most of its time among these libraries.
    gc.freeze()
    try:
        launch.output = trainer.train(resume_from_checkpoint=resume)
    except Killed:
        assert do is kill
    except SystemExit as error:
        if error.code != 75:
            raise
    finally:
        gc.unfreeze()
        _end_persistent_workers(trainer)
        # A job that is exiting leaves its handlers in place.
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return launch


def _end_persistent_workers(trainer):
    """End them now. If the garbage collector did, it would wait 5 s for each."""
    evaluating = getattr(trainer, "_eval_dataloaders", {}).values()
    for loader in (trainer.callback_handler.train_dataloader, *evaluating):
        if trainer.args.dataloader_persistent_workers:
            loader.base_dataloader._iterator = None


def saved_steps(folder):
    markers = Path(folder).glob("checkpoint-*/checkpace-complete.json")
    return sorted(int(marker.parent.name.split("-")[1]) for marker in markers)


def assert_same_run(resumed, stock):
    assert resumed.output is not None
    assert resumed.weights == stock.weights
    assert resumed.history == stock.history
