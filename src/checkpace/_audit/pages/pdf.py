"""Parse a PDF by way of its text, laid out as on its pages so that a table keeps its columns."""

import io
import logging
import re

import pypdf

from checkpace._audit.pages.page import MAX_CHARACTERS, Page, TooLargeError
from checkpace._audit.pages.plain_text import add_lines
from checkpace._core.errors import InputError, quote

_MAX_PAGES = 300
_MAX_CONTENT_BYTES = 32 * 2**20
# A scan often has a page number or a stamp as text.
_MIN_LETTERS = 20
_DATE = re.compile(r"\d{1,4}[/.-]\d\d?[/.-]\d{1,4},? \d\d?:\d\d.{0,200}")
_PAGE_NUMBER = re.compile(r"(?:\S{1,8}://\S{1,500} )?\d{1,3}(?:/| of )\d{1,3}")

# Without a handler, Python prints each of pypdf's warnings about fonts.
logging.getLogger("pypdf").addHandler(logging.NullHandler())


def read_pdf(data: bytes, path: str) -> Page:
    """Parse a PDF. Its line numbers count the lines of the extracted text."""
    try:
        texts = _page_texts(data)
    except TooLargeError:
        raise
    except (pypdf.errors.FileNotDecryptedError, pypdf.errors.DependencyError):
        raise InputError(f"{path}: is encrypted. Print it to a new PDF, and audit that.") from None
    except Exception as error:  # On a damaged file, pypdf raises most of Python's own errors too.
        raise InputError(
            f"{path}: is a PDF that cannot be read ({quote(error)}). Save it again."
        ) from None
    if all(sum(map(str.isalpha, text)) < _MIN_LETTERS for text in texts):
        raise InputError(
            f"{path}: has no text, so it is scanned or only pictures. Run OCR on it, save the "
            "page as HTML, or fill in a claim file: checkpace audit --write-claim claim.toml"
        )
    text = "\n".join(map(_without_margins, texts))
    page = Page(source_lines=[" ".join(line.split()) for line in text.split("\n")])
    add_lines(page, text)
    return page


def _page_texts(data: bytes) -> list[str]:
    pages = pypdf.PdfReader(io.BytesIO(data)).pages
    if len(pages) > _MAX_PAGES:
        raise TooLargeError(f"it has over {_MAX_PAGES} pages")
    texts = []
    content_bytes = characters = 0
    for page in pages:
        stream = page.get_contents()
        if stream is None:
            continue
        content_bytes += len(stream.get_data())
        if content_bytes > _MAX_CONTENT_BYTES:
            raise TooLargeError("its pages unpack to over 32 MiB")
        texts.append(page.extract_text(extraction_mode="layout"))
        characters += len(texts[-1])
        if characters > MAX_CHARACTERS:
            raise TooLargeError("its text is over 4 MiB")
    return texts


def _without_margins(text: str) -> str:
    """Remove the date and the address that a browser prints on each page, even within a table."""
    lines = text.rstrip().split("\n")
    for index, margin in ((0, _DATE), (-1, _PAGE_NUMBER)):
        if margin.fullmatch(" ".join(lines[index].split())):
            lines[index] = ""
    return "\n".join(lines).strip("\n").rstrip() + "\n"
