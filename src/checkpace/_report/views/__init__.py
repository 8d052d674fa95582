"""Turns each kind of document into a `View`.

A kind has one module here, named after it, whose `view` function lists all that is shown. Read that
function first: the rest of the module words its sentences and rows. `phrases`, `doubts` and
`measured` hold the wording that several kinds share.
"""

from dataclasses import replace
from importlib import import_module

from checkpace._core.documents.base import Document
from checkpace._report.view import Tone, View


def view_of(document: Document) -> View:
    """Give a document's view, with its findings and without the parts that have nothing to show."""
    # Only this kind's module is imported, as a plan's brings SciPy and a listing must not wait.
    module = import_module(f"{__name__}.{document.kind.replace('-', '_')}")
    view: View = module.view(document)
    return replace(
        view,
        parts=[part for part in view.parts if not part.is_empty],
        tone=_tone_with_findings(view.tone, document),
        findings=document.findings,
    )


def _tone_with_findings(tone: Tone | None, document: Document) -> Tone | None:
    """Lower a view's own tone, so that it is never greener than the most severe finding."""
    severities = {finding.severity for finding in document.findings}
    if tone == "bad" or "error" in severities:
        return "bad"
    if "warning" in severities:
        return "unsure"
    return tone
