"""Opens the page in a real browser, which can reach no address."""

import base64
import io
import shutil
from dataclasses import dataclass, field

import lxml.etree
import pytest
from playwright.sync_api import sync_playwright
from pypdf import PdfReader

import checkpace
from tests.report.documents import DOCUMENTS, HOSTILE, SHORT_HOSTILE, hostile
from tests.support.services import require

pytestmark = pytest.mark.slow
A4_PIXELS, PHONE_PIXELS = 673, 390
BROKEN_IMAGES = "[...document.images].filter(img => !img.naturalWidth).map(img => img.alt)"
TOO_WIDE = "document.documentElement.scrollWidth > innerWidth"


@dataclass
class Seen:
    messages: list = field(default_factory=list)
    requests: list = field(default_factory=list)


@pytest.fixture(scope="module")
def browser():
    require(path := shutil.which("chromium"), "Chromium is not installed")
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def visit(browser, tmp_path):
    """Open this HTML from a file, and give the tab and all that it said or asked for."""
    tab, seen = browser.new_page(), Seen()
    address = (tmp_path / "report.html").as_uri()
    tab.on("console", lambda message: seen.messages.append(message.text))
    tab.on("pageerror", lambda error: seen.messages.append(error.message))

    def note_request(request):
        if request.url != address:
            seen.requests.append(request.url)

    tab.on("request", note_request)

    def go(html):
        (tmp_path / "report.html").write_text(html, encoding="utf-8")
        tab.goto(address)
        return tab, seen

    yield go
    tab.close()


@pytest.fixture(scope="module")
def everything():
    return checkpace.report(DOCUMENTS.values())


def test_every_kind_loads_offline_without_a_message(visit, everything):
    tab, seen = visit(everything)
    assert seen == Seen()
    assert tab.locator("article").count() >= len(DOCUMENTS)
    assert tab.locator("img").count() >= 10
    assert tab.evaluate(BROKEN_IMAGES) == []
    tab.set_viewport_size({"width": PHONE_PIXELS, "height": 800})
    assert not tab.evaluate(TOO_WIDE)


def test_it_prints_whole_with_the_decision_first(visit, everything):
    tab, _ = visit(everything)
    pages = [page.extract_text() for page in PdfReader(io.BytesIO(tab.pdf(format="A4"))).pages]
    assert "The decision" in pages[0]
    assert "Total loss" in "".join(pages)
    tab.emulate_media(media="print")
    tab.set_viewport_size({"width": A4_PIXELS, "height": 1000})
    assert not tab.evaluate(TOO_WIDE)


def test_text_from_outside_stays_text(visit, tmp_path):
    tab, seen = visit(checkpace.report(hostile(tmp_path), title=HOSTILE))
    assert seen == Seen()
    assert tab.title() == HOSTILE
    assert tab.locator("script, i, img:not([src^='data:'])").count() == 0
    for place in ("h1", "td:first-child", "blockquote", "samp", ".given"):
        assert any(HOSTILE in text for text in tab.locator(place).all_text_contents()), place
    shown = tab.locator("body").text_content()
    assert all(text in shown for text in ("<i>receipt.json", r"\u202egpj.exe", r"\x1b[2J", "訓練"))
    assert tab.evaluate(BROKEN_IMAGES) == []
    source = tab.get_by_alt_text("The failure rate by segment").get_attribute("src")
    chart = lxml.etree.fromstring(base64.b64decode(source.partition(",")[2]))
    assert SHORT_HOSTILE in chart.itertext()


def test_these_checks_see_a_bad_page(visit):
    tab, seen = visit('<img alt="a" src="gone.png"><script>gone()</script><hr width="9000">')
    assert [url.rpartition("/")[2] for url in seen.requests] == ["gone.png"]
    assert "gone is not defined" in seen.messages
    assert tab.evaluate(BROKEN_IMAGES) == ["a"]
    assert tab.evaluate(TOO_WIDE)
