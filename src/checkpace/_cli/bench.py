import os
from typing import Any

import typer

import checkpace
from checkpace._cli import flags, progress
from checkpace._cli.flags import flag
from checkpace._cli.output import answer, in_silence

_FLAGS = [
    flag(
        "workload",
        str,
        "NAME",
        "tiny, gpt2, llama-8b, llama-70b, llama-405b, llama-1t, or your own module:function. "
        "Default: gpt2.",
    ),
    flag(
        "engine",
        list[str],
        "NAME",
        "checkpace, torch-save, safetensors, dcp, dcp-async, tensorizer, orbax, all, or your own "
        "module:Class. Default: checkpace, torch-save and dcp-async.",
    ),
    flag("storage", list[str], "LOCATION", "A folder, s3://... or gs://... Default: this folder."),
    flag("baseline", str, "NAME", "The engine to compare with. Default: torch-save, if it runs."),
]


@flags.with_flags(_FLAGS, flags.RUNS, flags.OUTPUT)
def bench(**given: Any) -> None:
    """Measure what checkpoints cost during training.

    --engine and --storage may be repeated. The exit status is 1 when an engine fails, or restores
    another state than it saved.

    \b
    checkpace bench --workload gpt2 --storage /mnt/shared -o costs.json
    torchrun --nproc-per-node 8 -m checkpace bench --workload llama-8b
    """
    from checkpace._report.bench import render

    if os.environ.get("RANK", "0") != "0" and os.environ.get("WORLD_SIZE"):
        return in_silence(checkpace.bench, flags.given(given))
    document = answer(checkpace.bench, render, None, flags.given(given), progress.stages)
    if any(each.error or each.identical is False for each in document.results):
        raise typer.Exit(1)
    return None
