from typing import Any

import typer

import checkpace
from checkpace._cli import flags, progress
from checkpace._cli.flags import Flag
from checkpace._cli.output import answer, in_silence
from checkpace._distributed.environment import torchrun_rank

_FLAGS = [
    Flag(
        "workload",
        str,
        "NAME",
        "tiny, gpt2, llama-8b, llama-70b, llama-405b, llama-1t, or your own module:function. "
        "Default: gpt2.",
    ),
    Flag(
        "engine",
        list[str],
        "NAME",
        "checkpace, torch-save, safetensors, dcp, dcp-async, tensorizer, orbax, all, or your own "
        "module:Class. Default: checkpace, torch-save and dcp-async.",
    ),
    Flag("storage", list[str], "LOCATION", "A folder, s3://... or gs://... Default: this folder."),
    Flag("baseline", str, "NAME", "The engine to compare with. Default: torch-save, if it runs."),
]


@flags.with_flags({"What to measure": _FLAGS, "Runs": flags.RUNS, "Output": flags.OUTPUT})
def bench(**given: Any) -> None:
    """Measure what checkpoints cost during training.

    The exit status is 1 when an engine fails, or restores another state than it saved.

    \b
    checkpace bench --workload gpt2 --storage /mnt/shared -o costs.json
    torchrun --nproc-per-node 8 -m checkpace bench --workload llama-8b
    """
    from checkpace._report.terminal import render

    if torchrun_rank() != 0:
        return in_silence(checkpace.bench, given)
    document = answer(checkpace.bench, render, None, given, progress.stages)
    if any(each.error or each.identical is False for each in document.results):
        raise typer.Exit(1)
    return None
