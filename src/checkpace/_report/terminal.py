"""Renders a document as text for the terminal."""

from importlib import import_module

from checkpace._core.documents.base import Document

_MODULES = {"bench-serve": "serve", "audit-comparison": "audit"}


def render(document: Document) -> str:
    module = import_module(f"checkpace._report.{_MODULES.get(document.kind, document.kind)}")
    text: str = module.render(document)
    return text
