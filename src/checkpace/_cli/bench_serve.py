from functools import partial
from typing import Annotated, Any

import typer

import checkpace
from checkpace._cli import flags, progress
from checkpace._cli.flags import flag
from checkpace._cli.output import answer

_FLAGS = [
    flag("request", str, "FILE", "The body of a request to POST. Default: a GET."),
    flag("request_url", str, "URL", "Where it goes, like /v1/completions. Default: --ready."),
    flag("storage", list[str], "FOLDER", "For the snapshots. Default: this folder."),
    flag("criu", str, "PATH", "CRIU's program. Default: criu, unless there is a --system."),
    flag("system", list[str], "FILE", "Another system's commands, in TOML."),
    flag("phase", list[str], "NAME=REGEX", "A phase of the cold start, which ends at this line."),
    flag("requests", int, "N", "Requests for each latency and throughput. Default: 10."),
    flag("concurrency", int, "N", "How many are sent at once. Default: 1."),
    flag("ignore", list[str], "KEY", "A field of the answer that may change, such as a time."),
    flag("evict", list[str], "PATH", "Drop this from the page cache before each start."),
    flag("disclose", list[str], "ITEM=TEXT", "What cannot be detected, like 'model=GPT-2, 124M'."),
]
_COMMAND = typer.Argument(metavar="-- COMMAND", help="Starts the server.", show_default=False)
_READY = typer.Option(metavar="URL", help="Answers 200 once it is ready.", show_default=False)


@flags.with_flags(_FLAGS, flags.RUNS, flags.OUTPUT)
def bench_serve(
    command: Annotated[list[str], _COMMAND], ready: Annotated[str, _READY], **given: Any
) -> None:
    """Measure a server's cold start against its restore from a snapshot.

    The exit status is 1 when a system fails, or the answers change with a restore.

    \b
    checkpace bench-serve --ready http://127.0.0.1:8000/health \\
        --request request.json --request-url /v1/completions -- vllm serve MODEL
    """
    from checkpace._report.serve import render

    function = partial(checkpace.bench_serve, command, ready=ready)
    document = answer(function, render, None, flags.given(given), progress.stages)
    failed = any(each.error or each.equal_answers is False for each in document.results)
    if failed or document.baseline.error:
        raise typer.Exit(1)
