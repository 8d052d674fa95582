"""The smallest job for each way of writing checkpoints, through public names alone.

Each resumes from `folder`, saves after every step, and ends at step `last`. It calls
`report.restored(step, whole)` once, and `report.acknowledged(step)` when a save is said to be
durable. Its tensors count the steps, so a mix of two checkpoints is not `whole`.
"""

import json

import lightning
import torch
import transformers

import checkpace
from checkpace.integrations.lightning import CheckpaceCallback as LightningCallback
from checkpace.integrations.transformers import CheckpaceCallback as TrainerCallback


class Model(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1000))
        # Every value differs, so that a block in the wrong place is seen too.
        self.register_buffer("counter", torch.arange(size, dtype=torch.int32))

    def forward(self, x):
        self.counter += 1
        return {"loss": (self.weight * x.mean()).mean()}

    def is_at(self, step):
        return torch.equal(self.counter, torch.arange(len(self.counter), dtype=torch.int32) + step)


def with_store(folder, size, last, report):
    # The frozen part's file is linked from each checkpoint to the next.
    base = torch.nn.Embedding.from_pretrained(torch.zeros(300, 500))
    state = {"model": (model := Model(size)), "base": base, "step": 0}
    with checkpace.Store(folder, keep=1) as store:
        first = store.restore(state) or 0
        has_base = bool((base.weight == min(first, 1)).all())
        report.restored(first, has_base and model.is_at(first) and state["step"] == first)
        base.weight.fill_(1)
        for step in range(first + 1, last + 1):
            model.counter += 1
            state["step"] = step
            store.save(step, state).wait()
            report.acknowledged(step)


def with_run(folder, size, last, report):
    """A Run promises its last step when its loop ends, so this is a series of short ones."""
    is_first, step = True, 0
    while step < last:
        model = Model(size)
        with checkpace.Run(folder, {"model": model}, every="1 steps", keep=1) as run:
            if is_first:
                report.restored(run.step, model.is_at(run.step))
            for _ in run.steps(min(run.step + 3, last)):
                model.counter += 1
        is_first, step = False, run.step
        report.acknowledged(step)


class LedgerFollower:
    """A callback saves in the background, and says in its ledger when a save is durable."""

    def __init__(self, folder, report):
        self.ledger, self.report = folder / "ledger", report
        self.earlier_files = set(self.ledger.glob("*.jsonl"))
        self.step = 0

    def acknowledge(self):
        for file in set(self.ledger.glob("*.jsonl")) - self.earlier_files:
            for record in map(json.loads, file.read_bytes().split(b"\n")[:-1]):
                if record["type"] == "saved" and record["step"] > self.step:
                    self.step = record["step"]
                    self.report.acknowledged(self.step)


def with_trainer(folder, size, last, report):
    follower = LedgerFollower(folder, report)

    class Reporter(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            report.restored(state.global_step, model.is_at(state.global_step))

        def on_step_begin(self, *_, **__):
            follower.acknowledge()

    callback = TrainerCallback(folder, every="1 steps", keep=1)
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=last,
        lr_scheduler_type="constant",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        report_to=[],
    )
    data = [{"x": torch.ones(1)}] * 64
    callbacks = [callback, Reporter()]
    trainer = transformers.Trainer(Model(size), arguments, train_dataset=data, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=callback.latest())
    report.acknowledged(last)


class Module(lightning.LightningModule):
    def __init__(self, size):
        super().__init__()
        self.model = Model(size)

    def training_step(self, batch):
        return self.model(batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def with_lightning(folder, size, last, report):
    follower = LedgerFollower(folder, report)

    # It has no attributes, since a resume would restore them.
    class Reporter(lightning.Callback):
        def on_train_start(self, trainer, module):
            report.restored(trainer.global_step, module.model.is_at(trainer.global_step))

        def on_train_batch_start(self, *_):
            follower.acknowledge()

    callback = LightningCallback(folder, every="1 steps", keep=1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        num_nodes=torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1,
        strategy="ddp" if torch.distributed.is_initialized() else "auto",
        max_steps=last,
        callbacks=[callback, Reporter()],
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
    )
    # The epoch outlasts the job, since the save of an epoch's last step comes later.
    loader = torch.utils.data.DataLoader(torch.ones(100_000, 1))
    trainer.fit(Module(size), loader, ckpt_path=callback.latest())
    report.acknowledged(last)


WRITERS = {
    "Store": with_store,
    "Run": with_run,
    "Trainer": with_trainer,
    "Lightning": with_lightning,
}


def statuses(writer, folder, *, verify):
    """Return each checkpoint's status. A run that has not made its folder yet has none."""
    location = folder / "checkpoints" if writer == "Run" else folder
    try:
        listing = checkpace.checkpoints(location, verify=verify)
    except checkpace.InputError as error:
        if "no such folder" not in str(error):
            raise
        return []
    return [checkpoint.status for checkpoint in listing.checkpoints]
