"""The README and the manual, as commands, code, links and headings."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@dataclass(frozen=True)
class Block:
    page: Path
    language: str
    text: str


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def blocks(page):
    """Yield a page's blocks in order. An indented block is shell, with a block for each command."""
    for token in tokens(page):
        if token.type not in ("fence", "code_block"):
            continue
        if token.info in ("", "sh"):
            lines = re.sub(r"\s*\\\n\s*", " ", token.content).splitlines()
            commands = (re.sub(r"(^|\s)# .*", "", line).strip() for line in lines)
            yield from (Block(page, "sh", command) for command in commands if command)
        else:
            yield Block(page, token.info, token.content)


def inline(page, *kinds):
    return [
        child for token in tokens(page) for child in token.children or () if child.type in kinds
    ]


def code_spans(page):
    return [span.content for span in inline(page, "code_inline")]


def links(page):
    found = inline(page, "link_open", "image")
    return [link.attrs.get("href") or link.attrs["src"] for link in found]


def anchors(page):
    """Return the anchors of a page's headings, as GitHub makes them."""
    found = tokens(page)
    titles = (
        found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open"
    )
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def rows(page):
    """Return the cells of every table's rows, without the headers."""
    found, in_body = [], False
    for token in tokens(page):
        if token.type in ("tbody_open", "tbody_close"):
            in_body = token.type == "tbody_open"
        elif in_body and token.type == "tr_open":
            found.append([])
        elif in_body and token.type == "inline":
            found[-1].append(token.content)
    return found
