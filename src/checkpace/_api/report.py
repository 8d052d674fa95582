import os
from collections.abc import Iterable
from pathlib import PurePath

from checkpace._api.arguments import Path
from checkpace._core.documents import kinds
from checkpace._core.documents.base import Document
from checkpace._core.errors import InputError
from checkpace._core.files import check_output, write_text
from checkpace._core.vocabulary import Progress

_MOST_DOCUMENTS = 50
_OTHER_FORMATS = (".json", ".pdf", ".md", ".txt", ".csv", ".toml", ".png", ".svg")


def report(
    *documents: Document | Path | Iterable[Document | Path],
    output: Path | None = None,
    title: str = "Checkpoint report",
    on_progress: Progress | None = None,
) -> str:
    """One self-contained HTML page, which is also written to `output` if that is given.

    Each document is what another of these functions returned, or a file that it was saved to.
    Raises `InputError` for bad input.
    """
    given = [
        each
        for some in documents
        for each in ([some] if isinstance(some, Document | str | os.PathLike) else some)
    ]
    names = ["" if isinstance(each, Document) else os.fspath(each) for each in given]
    _check(names, None if output is None else os.fspath(output))
    read = []
    for done, (name, each) in enumerate(zip(names, given, strict=True)):
        if on_progress:
            on_progress(name, done, len(names))
        read.append((name, each if isinstance(each, Document) else _load(name)))

    if output is not None:
        # A vendor's saved page has the same suffix as a report.
        inputs = [dict(dict(each)["inputs"]) for _, each in read]
        sources = [name for each in inputs for name in each.get("files", each.get("logs", ()))]
        check_output(os.fspath(output), sources, "-o")

    # Here, so that a mistyped name does not wait for Matplotlib.
    from checkpace._report.html.page import render

    page = render(read, title)
    if output is not None:
        write_text(output, page)
    return page


def _load(name: str) -> Document:
    return kinds.load("/dev/stdin" if name == "-" else name)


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
