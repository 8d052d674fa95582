"""The whole page: every document's decision, then their pictures, then their inputs and method."""

import base64
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import count
from typing import Any

import jinja2
from markupsafe import Markup

from checkpace._core.documents.audit import Audit
from checkpace._core.documents.base import Document
from checkpace._core.documents.kinds import KINDS
from checkpace._core.documents.plan import Plan
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.severity import Severity
from checkpace._core.version import __version__
from checkpace._report.html import (
    audit,
    bench,
    charts,
    checkpoints,
    drill,
    fit,
    inputs,
    plan,
    review,
)
from checkpace._report.html.parts import Block, Chart, Listing, Table, Tone, View
from checkpace._report.layout import printable

_VIEWS: dict[str, Callable[[Any], View]] = {
    "plan": plan.of_plan,
    "review": review.of_review,
    "drill": drill.of_drill,
    "fit": fit.of_fit,
    "replay": plan.of_replay,
    "bench": bench.of_bench,
    "bench-serve": bench.of_serve,
    "audit-comparison": audit.of_comparison,
    "checkpoints": checkpoints.of_checkpoints,
}
_TONES: dict[Severity, Tone | None] = {"info": None, "warning": "unsure", "error": "bad"}


@dataclass(frozen=True)
class _Section:
    source: str
    view: View
    pictures: list[Block]
    details: list[Block]
    written_by: str
    notes: list[tuple[str, str]]
    inputs: list[tuple[str, str]]
    findings: Sequence[Finding]


def render(documents: Sequence[tuple[str, Document]], title: str) -> str:
    """Each document comes with the name of its file, or with none."""
    ordered = sorted(_with_their_fits(documents), key=lambda each: list(KINDS).index(each[1].kind))
    ordered = _told_apart(ordered)
    with charts.styled():
        sections = [_section(*each, [other for _, other in ordered]) for each in ordered]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["base64"] = _base64
    return environment.get_template("page.html").render(
        title=title, sections=sections, today=date.today(), version=__version__
    )


def _with_their_fits(documents: Sequence[tuple[str, Document]]) -> Iterator[tuple[str, Document]]:
    """A plan from a log holds its fit, which is shown unless the same one is shown already."""
    yield from documents
    shown = [each for _, each in documents]
    for source, each in documents:
        if isinstance(each, Plan) and each.fit and each.fit not in shown:
            shown.append(each.fit)
            yield source, each.fit


def _told_apart(documents: list[tuple[str, Document]]) -> list[tuple[str, Document]]:
    """Several of one kind that come from no file are numbered."""
    totals = Counter(each.kind for _, each in documents)
    places = {kind: count(1) for kind in totals}
    return [
        (source or f"{place} of {totals[each.kind]}" * (totals[each.kind] > 1), each)
        for source, each in documents
        for place in [next(places[each.kind])]
    ]


def _section(source: str, document: Document, among: list[Document]) -> _Section:
    # A plan repeats its fit's findings.
    plans = (each for each in among if isinstance(each, Plan) and each.fit == document)
    told = {finding for each in plans for finding in each.findings}
    try:
        if isinstance(document, Audit):
            view = audit.of_audit(document, [each for each in among if isinstance(each, Audit)])
        else:
            view = _VIEWS[document.kind](document)
        notes = [(label, " ".join(sentences)) for label, sentences in view.notes]
        given = inputs.given(dict(document)["inputs"])
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError) as error:
        # A schema holds each value's type, and not the many ways in which they must agree.
        raise InputError(
            f"{source or document.kind}: its values cannot be drawn ({error!r}). If it was "
            "edited, make it again."
        ) from error
    return _Section(
        source,
        replace(view, tone=_worst_tone(view.tone, document.findings)),
        _filled(view.pictures),
        _filled(view.details),
        document.written_by,
        [(label, text) for label, text in notes if text],
        given,
        [each for each in document.findings if each not in told],
    )


def _worst_tone(tone: Tone | None, findings: Sequence[Finding]) -> Tone | None:
    """A card is never greener than its most severe finding."""
    tones = {tone, *(_TONES[finding.severity] for finding in findings)}
    if "bad" in tones:
        return "bad"
    return "unsure" if "unsure" in tones else tone


def _as_text(value: object) -> object:
    """Escaping leaves the characters that would hide or reorder what follows them."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(re.sub(r"\s", " ", value))
    return value


def _base64(chart: Chart) -> Markup:
    return Markup(base64.b64encode(chart.svg).decode())


def _filled(blocks: Sequence[Block | None]) -> list[Block]:
    return [
        each
        for each in blocks
        if isinstance(each, Chart)
        or (isinstance(each, Table) and each.rows)
        or (isinstance(each, Listing) and each.lines)
    ]
