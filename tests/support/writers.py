"""One small training job, written for each kind of writer with its public names alone."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import checkpace
from tests.support.jobs import records

EVERY = 2


class Model(nn.Module):
    """Its `stamp` says which launch took which step last. Its masks are no divergence."""

    def __init__(self, width=4):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.allowed = nn.Parameter(torch.tensor([0.0, -torch.inf]))
        self.register_buffer("mask", torch.full((2,), -torch.inf))
        self.register_buffer("stamp", torch.zeros(2, dtype=torch.int64))

    def forward(self, x):
        return {"loss": (self.weight * x.mean()).square().mean() + self.allowed.softmax(0)[0]}


@dataclass
class Job:
    """It saves every two steps. `during` is called with the job as each step begins."""

    kind: str
    folder: Path
    steps: int
    during: Callable[["Job"], None] = lambda job: None
    launch: int = 0
    lr: float = 0.01
    samples: int = 16
    width: int = 4
    resume_from: int | None = None
    options: dict = field(default_factory=dict)
    resumed: tuple[int, int] | None = None
    """The stamp that it found: a launch, and a step."""
    step: int = 0

    def run(self):
        self.model = Model(self.width)
        KINDS[self.kind](self)
        self.resumed = self.resumed or tuple(self.model.stamp.tolist())
        return self

    def begin_step(self, step, optimizer):
        self.resumed = self.resumed or tuple(self.model.stamp.tolist())
        self.step, self.optimizer = step, optimizer
        self.model.stamp.copy_(torch.tensor([self.launch, step]))
        self.during(self)

    @property
    def pacing(self):
        return {"every": f"{EVERY} steps"} | self.options

    def poison(self):
        self.model.weight.data[0] = torch.nan


def _state(job):
    return {"model": job.model, "optimizer": torch.optim.AdamW(job.model.parameters(), job.lr)}


def _update(job, step, state):
    job.begin_step(step, state["optimizer"])
    job.model(torch.ones(1))["loss"].backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def _store(job):
    state = _state(job)
    with checkpace.Store(job.folder, **{"keep": 2} | job.options) as store:
        start = store.restore(state, step=job.resume_from) or 0
        for step in range(start + 1, job.steps + 1):
            _update(job, step, state)
            if step % EVERY == 0 or step == job.steps:
                store.save(step, state)


def _run(job, **more):
    with checkpace.Run(job.folder, state := _state(job), **job.pacing, **more) as run:
        for step, _ in run.batches(DataLoader(torch.ones(job.samples)), steps=job.steps):
            _update(job, step, state)


def _trainer(job, **more):
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    from checkpace.integrations.transformers import CheckpaceCallback

    class Steps(TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            job.begin_step(state.global_step + 1, optimizer)

    quiet = {"logging_strategy": "no", "disable_tqdm": True, "use_cpu": True, "report_to": []}
    arguments = TrainingArguments(
        job.folder,
        max_steps=job.steps,
        learning_rate=job.lr,
        lr_scheduler_type="constant",
        save_strategy="no",
        **quiet,
    )
    callback = CheckpaceCallback(job.folder, **job.pacing, **more)
    data = [{"x": torch.ones(1)}] * job.samples
    trainer = Trainer(job.model, arguments, train_dataset=data, callbacks=[callback, Steps()])
    trainer.remove_callback(PrinterCallback)
    named = job.resume_from and f"{job.folder}/checkpoint-{job.resume_from}"
    trainer.train(resume_from_checkpoint=named or callback.latest())


def _lightning(job):
    import lightning

    from checkpace.integrations.lightning import CheckpaceCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch):
            job.begin_step(self.global_step + 1, self.trainer.optimizers[0])
            return self.model(batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), job.lr)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    callback = CheckpaceCallback(job.folder, **job.pacing)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        max_steps=job.steps,
        callbacks=[callback],
        enable_checkpointing=False,
        **quiet,
    )
    named = job.resume_from and f"{job.folder}/checkpoint-{job.resume_from}/checkpoint.ckpt"
    loader = DataLoader(torch.ones(job.samples))
    trainer.fit(Module(), loader, ckpt_path=named or callback.latest())


def beside(folder):
    """Give the place of a job's local tier or mirror."""
    return folder.with_name(f"{folder.name}-beside")


KINDS = {
    "store": _store,
    "run": _run,
    "local tier": lambda job: _run(job, local=beside(job.folder)),
    "trainer": _trainer,
    "mirror": lambda job: _trainer(job, mirror=beside(job.folder)),
    "lightning": _lightning,
}


def at(step, action):
    """Make a `during` that acts at one step."""
    return lambda job: action(job) if job.step == step else None


def statuses(folder, **options):
    listed = checkpace.checkpoints(folder, **options).checkpoints
    return {found.step: found.status for found in listed}


def files_of(folder):
    """Give the bytes of every file under a folder, except the lock that readers take."""
    found = (path for path in folder.rglob("*") if path.name != ".checkpace-lock")
    return {path: path.read_bytes() for path in found if path.is_file()}


def until_durable(job):
    """Wait, as a step begins, for the save of the step before it."""

    def is_durable():
        if job.kind == "store":
            return statuses(job.folder).get(job.step - 1) == "complete"
        return job.step - 1 in [found["step"] for found in records(job.folder / "ledger", "saved")]

    deadline = time.monotonic() + 120
    while not is_durable():
        assert time.monotonic() < deadline
        time.sleep(0.02)
    if job.kind == "store":
        # Its folder is complete a moment before the save has tidied up.
        time.sleep(0.5)
