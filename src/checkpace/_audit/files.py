"""A file of any format as a claim."""

import re
from pathlib import Path, PurePath
from typing import Literal

from checkpace._audit import claim_file
from checkpace._audit.claims import shipped
from checkpace._audit.from_bench import from_bench
from checkpace._audit.from_page import from_page
from checkpace._audit.pages.aligned import add_lines
from checkpace._audit.pages.page import MOST_CHARACTERS, Cell, Page, TooLargeError
from checkpace._core.documents.audit import Claim
from checkpace._core.documents.bench import Bench
from checkpace._core.documents.peek import kind_of
from checkpace._core.documents.serve import BenchServe
from checkpace._core.errors import InputError, quote
from checkpace._core.wording import listing

Format = Literal["markdown", "html", "pdf", "text", "claim", "json"]

_LARGEST_BYTES = 32 * 2**20
_LIMITS: dict[Format, int] = {
    "markdown": MOST_CHARACTERS,
    "text": MOST_CHARACTERS,
    "claim": claim_file.LARGEST_BYTES,
}
_SUFFIXES: dict[Format, tuple[str, ...]] = {
    "markdown": (".md", ".markdown", ".mdx"),
    "html": (".html", ".htm", ".xhtml"),
    "pdf": (".pdf",),
    "text": (".txt", ".text", ".rst", ".log"),
    "claim": (".toml",),
    "json": (".json",),
}
_STARTS: dict[Format, bytes] = {
    "html": rb"(?i)<(?:!doctype|html|head|body|\?xml)",
    "json": rb'\{\s{0,99}"',
    "claim": rb"(?:#[^\n]{0,200}\n\s{0,9}){0,9}version ?= ?\d",
}
_WEB_ARCHIVE = re.compile(rb"From: <Saved by|MIME-Version:|bplist00")
_CUT_DOWN = "Save only the part with the benchmark."


def read_claim(path: str) -> Claim:
    data, file = _bytes(path)
    if _WEB_ARCHIVE.match(data):
        raise InputError(f"{path}: is a web archive. Save the page as HTML, or print it to a PDF.")
    kind = _format(data, file)
    if len(data) > (limit := _LIMITS.get(kind, _LARGEST_BYTES)):
        raise InputError(
            f"{path}: is over the limit of {limit >> 20} MiB for its format. {_CUT_DOWN}"
        )
    try:
        if kind == "pdf":
            from checkpace._audit.pages.pdf import pdf_text

            text = pdf_text(data, path)
        else:
            text = _text(data, path)
        if kind == "claim":
            return claim_file.from_claim_file(text, path)
        if kind == "json":
            return from_bench(_measurement(text, path), text, path)
        page = _page(text, kind)
    except TooLargeError as error:
        raise InputError(f"{path}: is over a limit: {error}. {_CUT_DOWN}") from None
    if not page.sentences:
        raise InputError(
            f"{path}: has no text to read, so it is empty, only pictures, or drawn by scripts. "
            "Open the page in a browser, and save it complete or print it to a PDF."
        )
    return from_page(page, path, kind)


def _bytes(path: str) -> tuple[bytes, PurePath]:
    if re.match(r"(?i)https?:/", path):
        raise InputError(f"{path}: is an address, and audit fetches nothing. Save the page first.")
    file = Path(path)
    try:
        file = file if file.is_file() else shipped().get(path.lower().removesuffix(".toml"), file)
        with file.open("rb") as opened:
            data = opened.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"{path}: cannot be read: {error.strerror}. Give a saved page, a claim file, a bench "
            f"document, or a claim that comes with checkpace: {listing(shipped(), word='or')}. "
            "Put quotes around a name that has spaces."
        ) from None
    if not data.removeprefix(b"\xef\xbb\xbf").strip():
        raise InputError(f"{path}: is empty. Save it again.")
    return data, file


def _format(data: bytes, file: PurePath) -> Format:
    start = data[:4096].removeprefix(b"\xef\xbb\xbf").lstrip()
    if start.startswith(b"%PDF-"):
        return "pdf"
    if file.name.lower().endswith(".toml.txt"):  # As Notepad saves it.
        return "claim"
    named = (each for each in _SUFFIXES if file.suffix.lower() in _SUFFIXES[each])
    seen = (each for each in _STARTS if re.match(_STARTS[each], start))
    return next(named, None) or next(seen, "markdown")


def _text(data: bytes, path: str) -> str:
    remedy = "Save it as UTF-8 Markdown, HTML or text, or as a PDF."
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: is not text in UTF-8. {remedy}") from None
    if "\0" in text:
        raise InputError(f"{path}: has zero bytes, so it is binary or in UTF-16. {remedy}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _page(text: str, kind: Format) -> Page:
    if kind in ("markdown", "html"):
        from checkpace._audit.pages.markup import read_html, read_markdown

        return read_html(text) if kind == "html" else read_markdown(text)
    lines = text.split("\n")
    page = Page(source_lines=lines if kind == "text" else [" ".join(e.split()) for e in lines])
    add_lines(page, (Cell(*each) for each in enumerate(lines, 1)))
    return page


def _measurement(text: str, path: str) -> Bench | BenchServe:
    kind = kind_of(text)
    if kind not in (None, "bench", "bench-serve"):
        raise InputError(
            f"{path}: is a document of kind {quote(kind)}, which holds no benchmark to audit. "
            "Give one from checkpace bench or bench-serve, a page or a claim file."
        )
    return (BenchServe if kind == "bench-serve" else Bench)._parse(text, path)
