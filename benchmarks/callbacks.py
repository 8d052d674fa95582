"""How long a save stops a trainer, with and without its callback, beside the Store.

The time is that from the end of one step to the start of the next, so it leaves out nothing that
a callback does. For a smaller model: python -m benchmarks.callbacks --layers 2 --width 256
"""

import argparse
import ctypes
import logging
import multiprocessing
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import lightning
import psutil
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import checkpace
from benchmarks.harness import Results
from checkpace.integrations.lightning import CheckpaceCallback as LightningCallback
from checkpace.integrations.transformers import CheckpaceCallback as TrainerCallback
from tests.support.jobs import records

EVERY, SAVES = 2, 4
STEPS = EVERY * SAVES + 1
PACING = {"every": f"{EVERY} steps", "keep": SAVES + 1, "quiet": True}
TOKENS = torch.arange(8)


class Measured(Exception):
    """Ends a job before the save at its end, which is not measured."""


class Clock:
    """Times the gaps between steps. With a `ledger`, it lets each save end before the next."""

    def __init__(self, ledger=None):
        self.ledger = ledger
        self.blocked_s = []
        self.resident_bytes = 0
        self._step = 0

    def step_ends(self):
        self._step += 1
        saved = (self._step - 1) // EVERY
        while self.ledger and len(records(self.ledger, "saved")) < saved:
            time.sleep(0.1)
        if self._step == STEPS:
            # Heap that is free but resident would differ between the jobs.
            ctypes.CDLL(None).malloc_trim(0)
            self.resident_bytes = psutil.Process().memory_info().rss
            raise Measured
        # A real step is long enough for what the last one left to do in the background.
        time.sleep(0.3)
        self._ended = time.perf_counter()

    def step_begins(self):
        if self._step and self._step % EVERY == 0:
            self.blocked_s.append(time.perf_counter() - self._ended)


def with_trainer(model, folder, clock):
    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            clock.step_begins()

        def on_step_end(self, *_, **__):
            clock.step_ends()

    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=100,
        per_device_train_batch_size=1,
        save_strategy="no" if clock.ledger else "steps",
        save_steps=EVERY,
        logging_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        report_to=[],
    )
    callbacks = [TrainerCallback(folder, **PACING)] if clock.ledger else []
    data = [{"input_ids": TOKENS, "labels": TOKENS}] * 100
    trainer = transformers.Trainer(model, arguments, None, data, callbacks=[*callbacks, Timer()])
    trainer.train()


def with_lightning(model, folder, clock):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    class Timer(lightning.Callback):
        def on_train_batch_start(self, *_):
            clock.step_begins()

        def on_train_batch_end(self, *_):
            clock.step_ends()

    if clock.ledger:
        saver = LightningCallback(folder, **PACING)
    else:
        saver = ModelCheckpoint(folder, every_n_train_steps=EVERY, save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=100,
        callbacks=[Timer(), saver],
        enable_checkpointing=not clock.ledger,
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader([TOKENS] * 100))


def with_store(model, folder, clock):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with checkpace.Store(folder, keep=SAVES) as store:
        for step in range(1, STEPS + 1):
            clock.step_begins()
            model(TOKENS[None], labels=TOKENS[None]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % EVERY == 0:
                store.wait()
            clock.step_ends()
            if step % EVERY == 0:
                store.save(step, {"model": model, "optimizer": optimizer})


def measure(job, has_callback, layers, width):
    """Run a job in this process, and return its clock and the bytes of its state."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.GPT2Config(n_layer=layers, n_embd=width, n_head=width // 64)
    model = transformers.GPT2LMHeadModel(config)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        clock = Clock(folder / "ledger" if has_callback else None)
        try:
            job(model, folder, clock)
        except Measured:
            return clock, 3 * sum(weight.nbytes for weight in model.parameters())
    raise RuntimeError("The job ended before its last step.")


def run(results, layers=12, width=768):
    def in_new_process(job, *, has_callback=False):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(measure, job, has_callback, layers, width).result()

    store, state_bytes = in_new_process(with_store)
    store_s = median(store.blocked_s[1:])
    results.add("Store: blocked, s", store_s)
    for name, job in (("Trainer", with_trainer), ("Lightning", with_lightning)):
        stock, _ = in_new_process(job)
        ours, _ = in_new_process(job, has_callback=True)
        stock_s, ours_s = median(stock.blocked_s[1:]), median(ours.blocked_s[1:])
        added = (ours.resident_bytes - stock.resident_bytes) / state_bytes
        results.add(f"{name}: blocked without the callback, s", stock_s)
        results.add(f"{name}: blocked with the callback, s", ours_s)
        results.add(f"{name}: without, over with", stock_s / ours_s, at_least=5)
        results.add(f"{name}: with, over the Store", ours_s / store_s, at_most=1.5)
        results.add(f"{name}: first save, over later", ours.blocked_s[0] / ours_s, at_most=1.5)
        results.add(f"{name}: memory added, over the state", added, at_most=1.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768, help="a multiple of 64")
    run(Results(), **vars(parser.parse_args()))
