"""Tell a log's format from its content, never from its name."""

import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

import msgspec

from checkpace._core.errors import InputError
from checkpace._history import json_text
from checkpace._history.delimited import Delimited
from checkpace._history.fixed_width import FixedWidth
from checkpace._history.header import find_header
from checkpace._history.kubernetes import Pods
from checkpace._history.records import JsonRecords, Parquet, json_lines
from checkpace._history.sacct_json import SacctJson
from checkpace._history.streams import Stream
from checkpace._history.table import Table

_OPENS_JSON = re.compile(rb'\s*(\{\s*("|\}|$)|\[\s*([\[{\]]|$))')
_REMARKS = re.compile(rb"(?:(?:```|//|#|\$ |sacct:|Warning:).*\n|\r?\n){1,200}")
_DOCUMENT_KEY = re.compile(rb'"(jobs|items)"\s*:\s*\[|"kind"\s*:\s*"Pod"')
_CONTROL = re.compile(rb"[\x00\x02-\x08\x0e-\x1a]")


class _Document(msgspec.Struct):
    kind: Any = None
    jobs: list[msgspec.Raw] | None = None
    items: list[msgspec.Raw] | None = None
    meta: dict[str, Any] | None = None
    errors: list[Any] | None = None


def open_table(stream: Stream, mapped: Iterable[str]) -> Table:
    head = stream.head
    if not head.strip():
        raise InputError(f"{stream.name}: is empty. Check the command that exported it.")
    if head.startswith(b"PAR1"):
        return Parquet(stream)
    # A stray control byte can sit in a job's name, but not in one byte of every fifty.
    if len(_CONTROL.findall(head[:4096])) > len(head[:4096]) / 50:
        raise InputError(
            f"{stream.name}: is a binary file, or text in UTF-16. Give sacct's output, or a table "
            "as CSV in UTF-8, JSON Lines or Parquet; gzip is the only compression read."
        )
    remarks = _REMARKS.match(head)
    if remarks and _OPENS_JSON.match(head, remarks.end()):
        # Their line ends stay, so that errors name the right line.
        stream.head = head = b"\n" * remarks[0].count(b"\n") + head[remarks.end() :]
    if _OPENS_JSON.match(head):
        first = head.lstrip().splitlines()[0].rstrip()
        if first.startswith(b"{") and first.endswith(b"}") and not _DOCUMENT_KEY.search(first):
            return json_lines(stream)
        return _json_document(stream)
    blocks = stream.blocks()
    block = next(blocks)
    header = find_header(stream.name, block, mapped)
    rows = filter(None, chain([block.split(b"\n", header.lines)[-1]], blocks))
    return (FixedWidth if header.spans else Delimited)(stream.name, header, rows)


def _json_document(stream: Stream) -> Table:
    whole = stream.whole()
    if whole[-10:].rstrip().endswith(b"```"):
        del whole[whole.rindex(b"```") :]
    data = json_text.as_utf8(whole)
    json_text.check_depth(stream.name, data)
    if stream.head.lstrip().startswith(b"["):
        records = json_text.decode(stream.name, data, list[dict[str, Any]])
        return JsonRecords(stream.name, [dict(enumerate(records, 1))], "record")
    document = json_text.decode(stream.name, data, _Document)
    if document.jobs is not None:
        return SacctJson(stream, document.jobs, document.meta or {}, document.errors or [])
    if document.items is not None or document.kind == "Pod":
        return Pods(stream.name, [msgspec.Raw(data)] if document.items is None else document.items)
    raise InputError(
        f"{stream.name}: is JSON, but has neither the 'jobs' of sacct --json nor the 'items' of "
        "kubectl get pods -o json. Give one of those, or a list of jobs."
    )
