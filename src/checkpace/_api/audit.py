"""The function behind `checkpace audit`."""

from collections.abc import Iterable
from typing import Unpack, overload

from checkpace._api.keywords import AuditKeywords
from checkpace._api.options import takes_options
from checkpace._audit import claim_form
from checkpace._audit.assess import assess
from checkpace._audit.compare import compare
from checkpace._audit.files import read_claim
from checkpace._core.documents.audit import Audit, AuditComparison, AuditInputs, Claim
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.options import read_options
from checkpace._core.values import Path, read_paths
from checkpace._core.vocabulary import Progress

_MOST_FILES = 20


@overload
def audit(
    file: Path, /, *, on_progress: Progress | None = None, **options: Unpack[AuditKeywords]
) -> Audit: ...
@overload
def audit(
    file: Path, other: Path, /, *more: Path, on_progress: Progress | None = None
) -> AuditComparison: ...
@overload
def audit(
    *files: Path | Iterable[Path],
    on_progress: Progress | None = None,
    **options: Unpack[AuditKeywords],
) -> Audit | AuditComparison: ...
@takes_options(AuditInputs)
def audit(
    *files: Path | Iterable[Path],
    on_progress: Progress | None = None,
    **options: Unpack[AuditKeywords],
) -> Audit | AuditComparison:
    """Check what a benchmark claim discloses and whether its arithmetic holds, or compare several.

    Each file is a saved page, a claim file, a bench document, or the name of a claim that comes
    with checkpace. With `write_claim` and no file, it writes an empty claim file and audits that.
    Raises `InputError` for bad input.
    """
    inputs = AuditInputs(files=read_paths(*files), **read_options(AuditInputs, options))
    _check(inputs.files, inputs.write_claim)
    claims = []
    for done, name in enumerate(inputs.files):
        if on_progress:
            on_progress(name, done, len(inputs.files))
        claims.append(read_claim(name))
    if len(claims) > 1:
        return _compare(claims, inputs)
    if inputs.write_claim:
        claim_form.write_claim(claims[0] if claims else None, inputs.write_claim)
        if not claims:
            # An empty claim lacks everything, which needs no finding.
            audited, _ = assess(read_claim(inputs.write_claim))
            return Audit._extending(audited, inputs=inputs)
    audited, findings = assess(claims[0])
    return Audit._extending(audited, inputs=inputs, findings=findings)


def _compare(claims: list[Claim], inputs: AuditInputs) -> AuditComparison:
    if len({claim.name for claim in claims}) < len(claims):
        # Their files' names tell claims of the same name apart.
        claims = [claim.model_copy(update={"name": claim.file}) for claim in claims]
    audits = []
    findings = []
    for claim in claims:
        audited, own_findings = assess(claim)
        audits.append(audited)
        findings += [
            Finding(code=finding.code, message=f"{audited.name}: {finding.message}")
            for finding in own_findings
        ]
    return AuditComparison(
        inputs=inputs, claims=tuple(audits), findings=tuple(findings), **compare(audits)
    )


def _check(names: tuple[str, ...], target: str | None) -> None:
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
