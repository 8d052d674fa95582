from functools import partial
from typing import Annotated, Any

import typer

import checkpace
from checkpace._cli import flags, progress
from checkpace._cli.flags import Flag
from checkpace._cli.output import answer

_SERVER = [
    Flag("ready", str, "URL", "Answers 200 once the server is ready.", required=True),
    Flag("request", str, "FILE", "The body of a request to POST. Default: a GET."),
    Flag("request_url", str, "URL", "Where it goes, like /v1/completions. Default: --ready."),
    Flag("ignore", list[str], "KEY", "A field of the answer that may change, such as a time."),
    Flag("phase", list[str], "NAME=REGEX", "A phase of the cold start, which ends at this line."),
    Flag("disclose", list[str], "ITEM=TEXT", "What cannot be detected, like 'model=GPT-2, 124M'."),
]
_SNAPSHOTS = [
    Flag("storage", list[str], "FOLDER", "Where they go. Default: this folder."),
    Flag("criu", str, "PATH", "CRIU's program. Default: criu, unless there is a --system."),
    Flag("system", list[str], "FILE", "Another system's commands, in TOML."),
]
_RUNS = [
    Flag("requests", int, "N", "Requests for each latency and throughput. Default: 10."),
    Flag("concurrency", int, "N", "How many are sent at once. Default: 1."),
    Flag("evict", list[str], "PATH", "Drop this from the page cache before each start."),
]
_COMMAND = typer.Argument(metavar="-- COMMAND", help="Starts the server.")


@flags.with_flags(
    {
        "The server": _SERVER,
        "Snapshots": _SNAPSHOTS,
        "Runs": [*flags.RUNS, *_RUNS],
        "Output": flags.OUTPUT,
    }
)
def bench_serve(command: Annotated[list[str], _COMMAND], **given: Any) -> None:
    """Measure a server's cold start against its restore.

    The exit status is 1 when a system fails, or the answers change with a restore.

    \b
    checkpace bench-serve --ready http://127.0.0.1:8000/health \\
        --request request.json --request-url /v1/completions \\
        -- vllm serve MODEL
    """
    from checkpace._report.terminal import render

    function = partial(checkpace.bench_serve, command)
    document = answer(function, render, None, given, progress.stages)
    failed = any(each.error or each.equal_answers is False for each in document.results)
    if failed or document.baseline.error:
        raise typer.Exit(1)
