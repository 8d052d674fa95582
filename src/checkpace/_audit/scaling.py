"""Test whether the time to restore grows with the bytes or with the parameters."""

from collections import defaultdict
from collections.abc import Sequence
from math import sqrt
from statistics import correlation, linear_regression

from checkpace._core.documents.audit import Row, Scaling, Trend

_MIN_ROWS_TO_FIT = 3
_MIN_ROWS_TO_CONFIRM = 4
# With fewer, only a near-perfect line could be told from chance, so no trend proves nothing.
_MIN_ROWS_TO_RULE_OUT = 6
_SIGNIFICANCE = 0.05
# Two lines are tried, and four rows show nothing of whether their noise is normal.
_SIGNIFICANCE_AT_MIN_ROWS = 0.005


def scaling(rows: Sequence[Row]) -> Scaling:
    """Fit time against bytes and against parameters by least squares, and say which it follows."""
    series = _longest_series(rows)
    by_bytes = _fit([(row.bytes, row.time_s) for row in series if row.bytes])
    by_parameters = _fit([(row.parameters, row.time_s) for row in series if row.parameters])
    trends = {"bytes": by_bytes, "parameters": by_parameters}
    significant = [name for name, trend in trends.items() if trend and _is_significant(trend)]
    if len(significant) == 2:
        follows = _stronger_predictor(series) or "both"
    elif significant:
        follows = significant[0]
    elif any(trend and trend.rows >= _MIN_ROWS_TO_RULE_OUT for trend in trends.values()):
        follows = "neither"
    else:
        follows = "too_few_rows"
    return Scaling.model_validate(
        {
            "follows": follows,
            "rows": len(series),
            "by_bytes": by_bytes,
            "by_parameters": by_parameters,
        }
    )


def _longest_series(rows: Sequence[Row]) -> list[Row]:
    """Return the most loads or restores that share a system and a clock, with each case once."""
    series: dict[object, dict[object, Row]] = defaultdict(dict)
    for row in rows:
        if row.clock != "save" and (row.bytes or row.parameters):
            case = (row.model, row.bytes, row.parameters)
            series[row.clock, row.system].setdefault(case, row)
    return list(max(series.values(), key=len, default={}).values())


def _fit(points: list[tuple[float, float]]) -> Trend | None:
    if len(points) < _MIN_ROWS_TO_FIT or len({x for x, _ in points}) < 2:
        return None
    xs, ys = zip(*points, strict=True)
    slope, intercept = linear_regression(xs, ys)
    r = correlation(xs, ys) if len(set(ys)) > 1 else 0
    return Trend(
        rows=len(points),
        intercept_s=intercept,
        slope_s=slope,
        r_squared=min(r * r, 1),
        p_value=_p_value(r, len(points) - 2),
    )


def _is_significant(trend: Trend) -> bool:
    level = _SIGNIFICANCE if trend.rows > _MIN_ROWS_TO_CONFIRM else _SIGNIFICANCE_AT_MIN_ROWS
    return trend.rows >= _MIN_ROWS_TO_CONFIRM and trend.slope_s > 0 and trend.p_value < level


def _stronger_predictor(rows: list[Row]) -> str | None:
    """Name the one of bytes and parameters that still explains the time with the other held fixed.

    The partial correlation of x and t, given y, is (xt - yt * xy) / sqrt((1 - xy^2)(1 - yt^2)),
    where each term is a plain correlation. If both pass, the better correlated one is named.
    """
    points = [(r.bytes, r.parameters, r.time_s) for r in rows if r.bytes and r.parameters]
    columns = list(zip(*points, strict=True))
    if len(points) < _MIN_ROWS_TO_CONFIRM or any(len(set(column)) < 2 for column in columns):
        return None
    sizes, counts, times = columns
    xy = correlation(sizes, counts)
    with_time = {"bytes": correlation(sizes, times), "parameters": correlation(counts, times)}
    passed = []
    for name, other in (("bytes", "parameters"), ("parameters", "bytes")):
        xt, yt = with_time[name], with_time[other]
        unexplained = (1 - xy**2) * (1 - yt**2)
        partial = (xt - yt * xy) / sqrt(unexplained) if unexplained > 1e-12 else 0
        if partial > 0 and _p_value(partial, len(points) - 3) < _SIGNIFICANCE:
            passed.append(name)
    return max(passed, key=lambda name: with_time[name], default=None)


def _p_value(r: float, degrees_of_freedom: int) -> float:
    """Return the two-sided p-value of a correlation, by Student's t."""
    from scipy.special import betainc

    return float(betainc(degrees_of_freedom / 2, 0.5, max(1 - r * r, 0)))
