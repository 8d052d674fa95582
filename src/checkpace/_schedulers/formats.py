"""Tell a log's format from its content, never from its name."""

import re
from collections.abc import Iterable
from itertools import chain, pairwise
from typing import Any

import msgspec

from checkpace._core.errors import InputError
from checkpace._runlogs.ledger_files import opens_a_ledger
from checkpace._schedulers.kubernetes import Pods
from checkpace._schedulers.sacct_json import SacctJson
from checkpace._tables import json_text
from checkpace._tables.delimited import Delimited
from checkpace._tables.fixed_width import FixedWidth
from checkpace._tables.header import find_header
from checkpace._tables.records import JsonRecords, Parquet, json_lines
from checkpace._tables.streams import Stream
from checkpace._tables.table import Table

_OPENS_JSON = re.compile(rb'\s*(\{\s*("|\}|$)|\[\s*([\[{\]]|$))')
_REMARKS = re.compile(rb"(?:(?:```|//|#|\$ |sacct:|Warning:).*\n|\r?\n){1,200}")
_DOCUMENT_KEY = re.compile(rb'"(jobs|items)"\s*:\s*\[\s*[{\]]|"kind"\s*:\s*"Pod"')
_NEXT_DOCUMENT = re.compile(rb"\}\r?\n(?=\{)|\n\}\s*(?=\{)")
_SACCT_TIME = re.compile(rb'"time"\s*:\s*\{')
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
    if opens_a_ledger(head):
        raise InputError(
            f"{stream.name}: is a ledger, which is read only as it was written, and not through "
            "a pipe or gzip. Give its folder, to checkpace review or to checkpace fit."
        )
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
        return _records(stream.name, json_text.without_nan(data))
    # Several follow each other where a command's output was appended, or passed through jq.
    starts = [0, *(match.end() for match in _NEXT_DOCUMENT.finditer(data))]
    texts = [msgspec.Raw(memoryview(data)[a:b]) for a, b in pairwise([*starts, len(data)])]
    documents = [
        json_text.decode(stream.name + f", document {number}" * (number > 1), text, _Document)
        for number, text in enumerate(texts, 1)
    ]
    if all(each.jobs is not None for each in documents):
        jobs = [job for each in documents for job in each.jobs or ()]
        if jobs and not _SACCT_TIME.search(bytes(jobs[0])):
            return _records(stream.name, b"[" + b",".join(jobs) + b"]")
        errors = [error for each in documents for error in each.errors or ()]
        return SacctJson(stream, jobs, documents[0].meta or {}, errors)
    if all(each.kind == "Pod" for each in documents):
        return Pods(stream.name, texts)
    if all(each.items is not None for each in documents):
        pods = Pods(stream.name, documents[0].items or [])
        for each in documents[1:]:
            pods.absorb(Pods(stream.name, each.items or []))
        return pods
    raise InputError(
        f"{stream.name}: is JSON, but has neither the 'jobs' of sacct --json nor the 'items' of "
        "kubectl get pods -o json. Give one of those, or a list of jobs."
    )


def _records(name: str, data: bytes | bytearray) -> JsonRecords:
    records = json_text.decode(name, data, list[dict[str, Any]])
    return JsonRecords(name, [dict(enumerate(records, 1))], "record")
