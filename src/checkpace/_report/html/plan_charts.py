"""A plan's pictures. The curves come from the model that its inputs and its fit describe."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from checkpace._core.documents.plan import Plan
from checkpace._core.vocabulary import DAY
from checkpace._core.wording import format_bytes, format_duration, format_number
from checkpace._planning.constraints import Constraints
from checkpace._planning.losses import LossModel
from checkpace._planning.survival import Floats
from checkpace._report.common import percent
from checkpace._report.html import charts
from checkpace._report.html.charts import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED
from checkpace._report.html.parts import Chart

_POINTS = 800
_REACH = 8
_NEVER = 1e6
"""Times the mean time's lower bound, which stands for a job that is never interrupted."""


def pictures(plan: Plan, model: LossModel) -> Iterator[Chart]:
    constraints = Constraints(plan.inputs, model.costs)
    grid = _intervals(plan, model, constraints)
    yield _loss(plan, model, constraints, grid)
    if plan.schedule_s:
        yield _schedule(plan, plan.schedule_s)
    yield _storage(plan, constraints, grid)


def _intervals(plan: Plan, model: LossModel, constraints: Constraints) -> Floats:
    best_s = plan.optimum_s or model.optimum_s
    marked = [best_s, *filter(None, [plan.interval_s, plan.inputs.current_s])]
    seen = [*marked, *plan.inputs.candidates_s]
    if not plan.interval_s:
        seen += [e for e in (constraints.shortest_s, constraints.longest_s) if 0 < e < math.inf]
    ends = min(best_s / _REACH, min(seen) / 1.5), max(best_s * _REACH, max(seen) * 1.5)
    # With the marked intervals in it, the curve meets them even beside a lifetime cap.
    return np.unique([*np.geomspace(*ends, _POINTS), *marked])


def _band(plan: Plan, model: LossModel) -> tuple[float, float, str]:
    assert plan.mtbf
    if not plan.mtbf.low_s:
        return model.mtbf_s / 2, model.mtbf_s * 2, "At half and twice the failure rate"
    if not plan.mtbf.high_s:
        return plan.mtbf.low_s, plan.mtbf.low_s * _NEVER, "At any failure rate that the log allows"
    return plan.mtbf.low_s, plan.mtbf.high_s, "Across the failure rate's 95% interval"


def _loss(plan: Plan, model: LossModel, constraints: Constraints, grid: Floats) -> Chart:
    (axes,) = charts.panels(4.6)
    losses = model.fixed(grid)
    low_s, high_s, band = _band(plan, model)
    worst, least = (model.at_mtbf(each).fixed(grid).total for each in (low_s, high_s))
    axes.plot(grid, losses.total, color=INK, linewidth=2.2, label="Total loss", zorder=4)
    axes.fill_between(grid, least, worst, color=INK, alpha=0.12, linewidth=0, label=band)
    axes.plot(grid, losses.save, "--", color=BLUE, label="Saving")
    axes.plot(grid, losses.rework, "-.", color=RED, label="Rework")
    axes.plot(grid, losses.restart, ":", color=PURPLE, label="Restore and downtime")
    if plan.schedule_s and plan.expected:
        label = f"The adopted schedule: {percent(plan.expected.total_loss)}"
        axes.axhline(plan.expected.total_loss, color=GREEN, linewidth=1.8, label=label)
    if best := plan.optimum:
        label, loss = f"Best: {format_duration(best.interval_s)}", best.total_loss - best.added_loss
        axes.plot(best.interval_s, loss, "o", color=INK, mfc="w", label=label, zorder=5)
    replayed = [(c.interval_s, c.replayed_loss) for c in plan.candidates if c.replayed_loss]
    if replayed:
        at, lost = np.transpose(replayed)
        axes.plot(at, lost, "x", color=GREY, label="Replayed on the log", zorder=5)
    marked = list(filter(None, map(plan.candidate, (plan.interval_s, plan.inputs.current_s))))
    tops = [3.2 * losses.total.min(), 1.25 * worst.min(), *(1.3 * e.total_loss for e in marked)]
    axes.set_ylim(0, min(max(tops), 1.0))
    axes.set_ylabel("Share of wall time lost")
    charts.in_percent(axes.yaxis)
    _interval_axis(axes, plan, constraints, grid)
    for name, interval_s, colour in _marks(plan):
        if found := plan.candidate(interval_s):
            axes.plot(interval_s, found.total_loss, "o", color=colour, zorder=6)
            axes.annotate(
                f"{name} {format_duration(interval_s)}\n{percent(found.total_loss)} lost",
                (interval_s, 1),
                xycoords=("data", "axes fraction"),
                xytext=(-4 * (side := _side(plan, interval_s)), 4),
                textcoords="offset points",
                ha=("center", "left", "right")[side],
                fontweight="bold",
            )
    caption = (
        "A short interval loses time to saving, and a long one to rework: training that an "
        "interruption throws away. The three thin lines add up to the total."
    )
    if plan.expected and plan.expected.added_loss:
        caption += " The plan's figures lie above the curve, as the log's own attempts lost more."
    if (np.diff(np.sign(np.diff(losses.total))) > 0).sum() > 2:
        caption += (
            " It is jagged because many attempts end at about the same age, so it matters whether "
            "a save falls just before that."
        )
    if plan.optimum and not math.isclose(
        now := model.total(plan.optimum.interval_s),
        plan.optimum.total_loss - plan.optimum.added_loss,
        rel_tol=1e-3,
    ):
        caption += (
            f" The curve and the plan disagree: at the best interval they give {now:.2%} and "
            f"{plan.optimum.total_loss:.2%}. Make the plan again."
        )
    return charts.finished([axes], "Loss against interval", caption, legend_columns=3)


def _marks(plan: Plan) -> Iterator[tuple[str, float, str]]:
    current_s = plan.inputs.current_s
    if plan.interval_s:
        name = "Fixed" if plan.schedule_s else "Adopted"
        yield name + " and current" * (plan.interval_s == current_s), plan.interval_s, GREEN
    if current_s and current_s != plan.interval_s:
        yield "Current", current_s, ORANGE


def _side(plan: Plan, interval_s: float) -> int:
    """Where a mark's label goes. Two turn away from each other, as their lines may be close."""
    return sum(int(np.sign(interval_s - other_s)) for _, other_s, _ in _marks(plan))


def _interval_axis(axes: Axes, plan: Plan, constraints: Constraints, grid: Floats) -> None:
    axes.set(xscale="log", xlim=(grid[0], grid[-1]), xlabel="Interval between checkpoints")
    charts.in_durations(axes.xaxis)
    for _, interval_s, colour in _marks(plan):
        axes.axvline(interval_s, color=colour, linewidth=1.4)
    floors = constraints.floors
    for from_s, to_s, limit, hatch in (
        (grid[0], constraints.shortest_s, max(floors, key=floors.__getitem__), "///"),
        (constraints.longest_s, grid[-1], "rpo", "\\" * 3),
    ):
        if (ends := np.clip([from_s, to_s], grid[0], grid[-1]))[0] < ends[1]:
            label = f"Ruled out by the {limit.replace('_', ' ').replace('rpo', 'RPO')} limit"
            axes.axvspan(
                *ends, fill=False, hatch=hatch, color="#b4bbc6", lw=0, label=label, zorder=0.8
            )


def _schedule(plan: Plan, schedule_s: tuple[float, ...]) -> Chart:
    (axes,) = charts.panels(2.8)
    shown = np.array([*schedule_s, schedule_s[-1]])
    ages = plan.inputs.restore_s + np.r_[0, np.cumsum(shown + plan.inputs.save_s)]
    axes.stairs(shown, ages, baseline=None, color=GREEN, linewidth=1.8)
    axes.set(xlim=(0, ages[-1]), xlabel="Time since the launch")
    axes.set(ylim=(0, 1.1 * shown.max()), ylabel="Interval")
    charts.in_durations(axes.xaxis)
    charts.in_durations(axes.yaxis)
    caption = "It saves more often at the ages when an attempt is likelier to be interrupted."
    return charts.finished([axes], "The adopted schedule", f"{caption} The last interval repeats.")


def _storage(plan: Plan, constraints: Constraints, grid: Floats) -> Chart:
    limits, size = plan.inputs, plan.inputs.size_bytes
    written = (size or 1) * DAY / grid
    shown = [
        ("Written a day" if size else "Saves a day", written, limits.bandwidth_bytes_per_s, DAY)
    ]
    if constraints.retained(grid[0]):
        held = np.array([constraints.retained(each) for each in grid])
        shown.append(("Held", held, limits.capacity_bytes, 1))
    spelled = format_bytes if size else format_number
    panels = charts.panels(3.0, columns=len(shown))
    for axes, (title, values, limit, scale) in zip(panels, shown, strict=True):
        axes.plot(grid, values, color=INK, linewidth=1.8)
        if limit:
            axes.axhline(limit * scale, color=GREY, linestyle="--", label="Your limit")
        axes.set_title(title)
        _interval_axis(axes, plan, constraints, grid)
        levels = [np.median(values), *filter(None, [limit and limit * scale])]
        for name, interval_s, colour in _marks(plan):
            levels.append(value := float(np.interp(interval_s, grid, values)))
            axes.plot(
                interval_s, value, "o", color=colour, label=f"{name} {format_duration(interval_s)}"
            )
            # There is no room on the left near the axis.
            left = _side(plan, interval_s) < 0 and interval_s > 3 * grid[0]
            offset, side = ((-5, -12), "right") if left else ((5, 5), "left")
            point = (interval_s, value)
            axes.annotate(spelled(value), point, offset, textcoords="offset points", ha=side)
        axes.set_ylim(0, 1.3 * max(levels))
        axes.yaxis.set_major_formatter(lambda value, _: spelled(value) if value > 0 else "0")
        axes.tick_params(axis="x", labelsize=9)
    caption = (
        "Storage is no part of the loss above. It bounds the interval only through your limits."
    )
    caption += "" if size else " For bytes, give the plan --size."
    return charts.finished(panels, "Storage against interval", caption, legend_columns=3)
