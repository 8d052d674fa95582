"""Values from a file pass none of the checks on a flag, and may overflow what is made of them."""

from collections.abc import Mapping

from checkpace._core.errors import InputError, quote

_DIVISORS = ("interval_s", "schedule_s", "mtbf_s", "compression", "deduplication")


def _is_plausible(key: str, value: float) -> bool:
    return 1e-12 <= value <= 1e21 or (value == 0 and key not in _DIVISORS)


def require_plausible(values: Mapping[str, object], path: object) -> None:
    for key, value in values.items():
        for each in value if isinstance(value, tuple) else (value,):
            if isinstance(each, int | float) and not _is_plausible(key, each):
                raise InputError(
                    f"{path}: gives {quote(each, 24)} for {key}, which cannot be right. If it was "
                    "edited, make it again."
                )
