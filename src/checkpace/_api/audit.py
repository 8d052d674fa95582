import os
from collections.abc import Iterable
from typing import overload

from checkpace._api.arguments import Path, paths
from checkpace._audit import claim_form
from checkpace._audit.assess import assess
from checkpace._audit.compare import compare
from checkpace._audit.files import read_claim
from checkpace._core.documents.audit import Audit, AuditComparison, AuditInputs
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import Progress

_MOST_FILES = 20


@overload
def audit(
    file: Path, /, *, write_claim: Path | None = None, on_progress: Progress | None = None
) -> Audit: ...
@overload
def audit(
    file: Path, other: Path, /, *more: Path, on_progress: Progress | None = None
) -> AuditComparison: ...
@overload
def audit(
    *files: Path | Iterable[Path],
    write_claim: Path | None = None,
    on_progress: Progress | None = None,
) -> Audit | AuditComparison: ...
def audit(
    *files: Path | Iterable[Path],
    write_claim: Path | None = None,
    on_progress: Progress | None = None,
) -> Audit | AuditComparison:
    """What a benchmark claim discloses and whether its arithmetic holds, or how several compare.

    Each file is a saved page, a claim file, a bench document, or the name of a claim that comes
    with checkpace. `write_claim` also writes what was found in one as a claim file; with no file
    it writes an empty one, and audits that. Raises `InputError` for bad input.
    """
    names = [name for each in files for name in paths(each)]
    target = None if write_claim is None else os.fspath(write_claim)
    _check(names, target)
    claims = []
    for done, name in enumerate(names):
        if on_progress:
            on_progress(name, done, len(names))
        claims.append(read_claim(name))
    if target:
        claim_form.write_claim(claims[0] if claims else None, target)
    inputs = AuditInputs(files=tuple(names), write_claim=target)
    if len(claims) < 2:
        audited, findings = assess(claims[0] if claims else read_claim(target or ""))
        return Audit._extending(audited, inputs=inputs, findings=findings if claims else ())
    if len({each.name for each in claims}) < len(claims):
        claims = [each.model_copy(update={"name": each.file}) for each in claims]
    assessed = list(map(assess, claims))
    return AuditComparison(
        inputs=inputs,
        claims=tuple(each for each, _ in assessed),
        findings=tuple(
            Finding(code=finding.code, message=f"{each.name}: {finding.message}")
            for each, findings in assessed
            for finding in findings
        ),
        **compare([each for each, _ in assessed]),
    )


def _check(names: list[str], target: str | None) -> None:
    if not (names or target):
        raise InputError(
            "The file is missing. Give a saved page, a claim file or a bench document."
        )
    if len(names) > _MOST_FILES:
        raise InputError(f"{len(names)} files are over the limit of {_MOST_FILES}. Give fewer.")
    if target is not None and len(names) > 1:
        raise InputError("--write-claim writes the claim of one file. Give one at a time.")
    if target is not None and not target.lower().endswith(".toml"):
        raise InputError(f"--write-claim {target} does not end in .toml. Name it like claim.toml")
