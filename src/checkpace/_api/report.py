"""The function behind `checkpace report`."""

import os
from collections.abc import Iterable
from pathlib import PurePath
from typing import Annotated, Unpack

from checkpace._api.keywords import ReportKeywords
from checkpace._api.options import takes_options
from checkpace._core import values
from checkpace._core.documents import kinds
from checkpace._core.documents.base import Document, Record
from checkpace._core.errors import InputError
from checkpace._core.files import check_output, write_text
from checkpace._core.options import Group, Option, read_options
from checkpace._core.values import Path
from checkpace._core.vocabulary import Progress

_MOST_DOCUMENTS = 50
_OTHER_FORMATS = (".json", ".pdf", ".md", ".txt", ".csv", ".toml", ".png", ".svg")


class ReportOptions(Record):
    """Declares the options of `checkpace report`, which has no document to store them in."""

    title: Annotated[
        str, Option("--title", values.text("TEXT"), Group.OUTPUT, "The page's heading.")
    ] = "Checkpoint report"


@takes_options(ReportOptions)
def report(
    *documents: Document | Path | Iterable[Document | Path],
    output: Path | None = None,
    on_progress: Progress | None = None,
    **options: Unpack[ReportKeywords],
) -> str:
    """Return one self-contained HTML page, and also write it to `output` if that is given.

    Each document is what another of these functions returned, or a file that it was saved to.
    Raises `InputError` for bad input.
    """
    title = ReportOptions(**read_options(ReportOptions, options)).title
    sources: list[Document | Path] = []
    for given in documents:
        sources += [given] if isinstance(given, Document | str | os.PathLike) else given
    names = ["" if isinstance(source, Document) else os.fspath(source) for source in sources]
    _check(names, None if output is None else os.fspath(output))
    named_documents = []
    for done, (name, source) in enumerate(zip(names, sources, strict=True)):
        if on_progress:
            on_progress(name, done, len(names))
        named_documents.append((name, source if isinstance(source, Document) else _load(name)))

    if output is not None:
        # An audited page has the same suffix as a report, so it is easy to overwrite.
        for _, document in named_documents:
            check_output(os.fspath(output), _files_read_for(document), "-o")

    # It is imported here so that a mistyped name does not wait for Matplotlib.
    from checkpace._report.html.page import render

    page = render(named_documents, title)
    if output is not None:
        write_text(output, page)
    return page


def _load(name: str) -> Document:
    return kinds.load("/dev/stdin" if name == "-" else name)


def _files_read_for(document: Document) -> list[str]:
    inputs = dict(dict(document)["inputs"])
    return [*inputs.get("files", ()), *inputs.get("logs", ())]


def _check(names: list[str], output: str | None) -> None:
    if not names:
        raise InputError("The document is missing. Save one first: checkpace plan ... -o plan.json")
    if len(names) > _MOST_DOCUMENTS:
        raise InputError(
            f"{len(names)} documents are over the limit of {_MOST_DOCUMENTS}. Give fewer."
        )
    if output is None:
        return
    check_output(output, filter(None, names), "-o")
    if PurePath(output).suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"-o {output} is no name for a page in HTML. Name it like report.html. For a PDF, "
            "print that from a browser."
        )
