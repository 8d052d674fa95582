"""A plan's costs from whatever measured them. Each reader is imported only when it is needed."""

from typing import Any

from checkpace._api.costs import kinds
from checkpace._core.documents.peek import kind_of
from checkpace._core.documents.plausible import require_plausible
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding

_OF_BENCH = ("engine", "storage")
_OF_RUN = ("progress", "saved")
_OF_ANY_LOG = ("column", "date_format")

_Found = tuple[dict[str, Any], list[Finding]]


def with_costs(given: dict[str, Any]) -> _Found:
    """The inputs, with the measured medians wherever no flag gave a value."""
    path, spent = given.get("costs"), {"costs", *_OF_BENCH, *_OF_RUN}
    if path is None:
        if given.keys() & _OF_BENCH:
            raise InputError("--engine and --storage choose a result in --costs FILE. Add that.")
        if given.keys() & _OF_RUN:
            raise InputError("--progress and --saved are for a log in --costs FILE. Add that.")
        return given, []
    if not given.keys() & _OF_RUN:
        kinds.refuse_a_page(path)
    if given.keys() & _OF_RUN or kinds.is_a_runs(path):
        from checkpace._api.costs.of_run import of_run
        from checkpace._core.documents.review import RunInputs

        _refuse_a_choice(given, "a run's record")
        # Beside a scheduler's log, these describe that.
        spent.update(() if given["logs"] else _OF_ANY_LOG)
        reading = {key: given[key] for key in spent & given.keys() - {"costs"}}
        found, findings = of_run(RunInputs(sources=(path,), **reading), given)
    else:
        found, findings = _of_document(path, given)
    require_plausible(found, path)
    return found | {key: value for key, value in given.items() if key not in spent}, findings


def _of_document(path: str, given: dict[str, Any]) -> _Found:
    from checkpace._api.costs.of_bench import of_bench
    from checkpace._api.costs.of_claim import of_claim
    from checkpace._api.costs.of_receipt import of_receipt
    from checkpace._core.documents.bench import Bench
    from checkpace._core.documents.drill import Receipt

    if kinds.is_claim(path):
        return of_claim(path, given)
    text = Bench._read(path)
    kind = kind_of(text)
    if kind == "audit":
        return of_claim(path, given)
    if kind != "drill":
        return of_bench(Bench._parse(text, path), given)
    _refuse_a_choice(given, "a drill's receipt")
    return of_receipt(Receipt._parse(text, path), given)


def _refuse_a_choice(given: dict[str, Any], what: str) -> None:
    if given.keys() & _OF_BENCH:
        raise InputError(f"{given['costs']} is {what}, with one result. Drop --engine, --storage.")
