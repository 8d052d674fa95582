"""Links lead somewhere, and the flags, extras and files that sentences name exist."""

import re

import pytest

from tests.docs.listed import installs
from tests.docs.pages import PAGES, ROOT, anchors, code_spans, links
from tests.docs.reference import CLI, PARSERS

OF_OTHER_PROGRAMS = {"--delimiter", "--error", "--privileged", "--shutdown-timeout", "--signal"}
OF_OTHER_PROGRAMS |= {"--state"}
for_every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def flags_of(*commands):
    return {"--help"} | {
        flag for command in commands for param in command.params for flag in param.opts
    }


@for_every_page
def test_docs_links_resolve(page):
    for link in links(page):
        if link.startswith("https://"):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_page_is_linked_from_another():
    linked = {(page.parent / link.partition("#")[0]) for page in PAGES for link in links(page)}
    assert set(PAGES[1:]) <= {path.resolve() for path in linked}


@for_every_page
def test_docs_name_what_exists(page):
    every_flag = flags_of(CLI, *PARSERS.values()) | OF_OTHER_PROGRAMS
    for span in code_spans(page):
        flags = set(re.findall(r"(?<!\S)--[a-z-]+", span.partition(" -- ")[0]))
        if command := re.match(r"checkpace ([a-z][a-z-]*)", span):
            assert flags <= flags_of(PARSERS[command[1]]), span
        elif span.startswith(("--", "checkpace --", *(f"{name} " for name in PARSERS))):
            assert flags <= every_flag, span
        elif span.startswith("pip install "):
            installs(None, span)
        elif re.fullmatch(r"(examples|tests|benchmarks|src)/[\w./-]*", span):
            assert (ROOT / span).exists(), span
