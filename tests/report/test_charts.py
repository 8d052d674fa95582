"""Checks what the charts draw against formulas, lifelines and a run's own books."""

import json

import numpy as np
import pytest
from lifelines import KaplanMeierFitter, WeibullFitter
from pytest import approx

import checkpace
from checkpace._report.charts import drawing
from tests.report.documents import DOCUMENTS, edited, named_log, reviewed
from tests.support.logs import lives
from tests.support.runs import DAY, HOUR, Job


@pytest.fixture
def drawn(monkeypatch):
    """Report on a document, and give each chart's panels by its title."""
    found, finished = {}, drawing.finished

    def keep(axes, title, *rest, **options):
        found[title] = axes
        return finished(axes, title, *rest, **options)

    def draw(document):
        checkpace.report(document)
        return found

    monkeypatch.setattr(drawing, "finished", keep)
    return draw


def labelled(axes, label):
    (found,) = [child for child in axes.get_children() if str(child.get_label()).startswith(label)]
    return found


def band_at(band, x):
    points = band.get_paths()[0].vertices
    return sorted(set(points[points[:, 0] == x, 1]))


def exact_loss(interval, mtbf, save, restore):
    """Compute the loss from Daly's (2006) expected wall time of a segment."""
    return 1 - interval / (mtbf * np.exp(restore / mtbf) * np.expm1((interval + save) / mtbf))


def test_the_loss_curve_its_parts_and_its_marks(drawn):
    plan = checkpace.plan(mtbf="8h", save="2m", restore="10m", current="10m")
    (axes,) = drawn(plan)["Loss against interval"]
    intervals, total = labelled(axes, "Total loss").get_data()
    assert total == approx(exact_loss(intervals, 8 * HOUR, 120, 600))
    parts = (labelled(axes, name).get_ydata() for name in ("Saving", "Rework", "Restore"))
    assert sum(parts) == approx(total)
    assert band_at(labelled(axes, "At half and twice"), 600) == approx(
        [exact_loss(600, hours * HOUR, 120, 600) for hours in (16, 4)]
    )
    marks = {text.get_text().split()[0]: text.xy[0] for text in axes.texts}
    assert marks == {"Adopted": plan.interval_s, "Current": 600}


def test_a_logs_band_is_its_95_percent_interval(drawn, write):
    log = write(lives(np.random.default_rng(0).exponential(8 * HOUR, 30)))
    plan = checkpace.plan(log, nodes=1, save="2m", downtime=0, model="exact")
    (axes,) = drawn(plan)["Loss against interval"]
    assert band_at(labelled(axes, "Across"), plan.interval_s) == approx(
        [exact_loss(plan.interval_s, mtbf, 120, 0) for mtbf in (plan.mtbf.high_s, plan.mtbf.low_s)]
    )


def test_limits_are_hatched_and_storage_is_drawn_apart(drawn):
    plan = checkpace.plan(mtbf="72h", save="2m", size="720GB", bandwidth="200MB/s", rpo="3h")
    found = drawn(plan)
    (axes,) = found["Loss against interval"]
    too_often = labelled(axes, "Ruled out by the bandwidth")
    too_seldom = labelled(axes, "Ruled out by the RPO")
    assert too_often.get_x() + too_often.get_width() == approx(720e9 / 200e6)
    assert too_seldom.get_x() == approx(3 * HOUR - 120)
    intervals, written = found["Storage against interval"][0].lines[0].get_data()
    assert written == approx(720e9 * DAY / intervals)


def test_survival_against_lifelines(drawn, write):
    random = np.random.default_rng(3)
    table = lives(10 * HOUR * random.weibull(0.7, 150), random.uniform(1, 40 * HOUR, 150))
    seconds, ended = table["duration"].to_numpy(), (table["state"] == "preempted").to_numpy()
    (axes,) = drawn(checkpace.fit(write(table), nodes=1))["Survival against the fitted models"]
    for label, fitter in (("Kaplan-Meier", KaplanMeierFitter()), ("Weibull", WeibullFitter())):
        ages, survival = labelled(axes, label).get_data()
        theirs = fitter.fit(seconds / HOUR, ended).survival_function_at_times(ages[1:] / HOUR)
        assert survival[1:] == approx(theirs.to_numpy(), abs=2e-3)
    ages, survival = labelled(axes, "Constant").get_data()
    assert survival == approx(np.exp(-ages * ended.sum() / seconds.sum()))


def test_the_rate_by_segment_and_over_time(drawn, tmp_path):
    fit = checkpace.fit(named_log(tmp_path / "log", ["a", "b"]), gpus=64, by="jobname")
    found = drawn(fit)
    (axes,) = found["The failure rate by segment"]
    names = [label.get_text() for label in axes.get_yticklabels()]
    dots = [line.get_xydata()[0] for line in axes.lines if line.get_marker() == "o"]
    by_name = {names[int(row)]: mtbf_s for mtbf_s, row in dots}
    log = tmp_path / "log"
    assert by_name == approx(
        {"The whole log": fit.mtbf.mtbf_s}
        | {name: checkpace.fit(log, gpus=64, where=f"jobname={name}").mtbf.mtbf_s for name in "ab"}
    )
    for axes, cause in zip(found["The failure rate over time"], fit.causes.values(), strict=True):
        lines = axes.collections[0].get_segments()
        assert [(line[0, 0] * DAY, line[0, 1]) for line in lines] == [
            approx((period.from_s, period.events / period.expected)) for period in cause.periods
        ]


def test_every_sample_of_a_benchmark(drawn):
    bench = json.loads(DOCUMENTS["bench"].read_text())
    clocks = ("blocked_s", "added_s", "durable_s", "load_s", "restore_s")
    series = [result[clock] for result in bench["results"] for clock in clocks]
    series += [
        limit[clock] for limit in bench["limits"] for clock in ("copy_s", "write_s", "read_s")
    ]
    series.append(bench["fresh"]["start_s"])
    timed = [sample for timing in series if timing for sample in timing["samples"]]
    (panels,) = drawn(DOCUMENTS["bench"]).values()
    lines = [line for axes in panels for line in axes.lines]
    dots = [x for line in lines if line.get_label() == "One run" for x in line.get_xdata()]
    assert timed
    assert sorted(dots) == sorted(timed)


def test_a_recovery_that_departs_is_drawn_though_most_are_not(drawn, tmp_path):
    def depart(receipt):
        first = receipt["recoveries"][0]
        wrong = first | {"losses": [[step, loss + 0.25] for step, loss in first["losses"]]}
        receipt["recoveries"] = [first] * 9 + [wrong]

    above, below = drawn(edited("drill", tmp_path / "r.json", depart))["Loss against the reference"]
    reference = json.loads(DOCUMENTS["drill"].read_text())["reference"]["losses"]
    assert labelled(above, "Reference").get_xydata().tolist() == reference
    assert labelled(below, "10. After").get_ydata() == approx(0.25)
    assert labelled(below, "1. After").get_ydata() == approx(0)


def test_a_timeline_agrees_with_the_runs_books(drawn, tmp_path):
    played, review = reviewed(tmp_path, 12)
    found = drawn(review)
    bars = found["The attempts"][0]
    for label, part in (("Restore", "restore"), ("Rework", "rework")):
        widths = [np.ptp(bar.vertices[:, 0]) for bar in labelled(bars, label).get_paths()]
        assert len(widths) == 12
        assert sum(widths) * DAY == approx(played.spent[part], abs=12 * 30)
    (axes,) = found["Where the time went"]
    names = (label.get_text() for label in axes.get_yticklabels())
    shares = dict(zip(names, axes.containers[0].datavalues, strict=True))
    assert shares["Rework"] == approx(played.spent["rework"] / played.wall, abs=0.002)
    assert shares["Downtime"] == approx(played.spent["downtime"] / played.wall, abs=0.002)


def test_a_long_timeline_is_summed_by_period(drawn, tmp_path):
    played, review = reviewed(tmp_path, 320, 900, Job(every=20, restore=50, downtime=100))
    above, below = drawn(review)["The attempts"]
    assert below.patches[0].get_data().values.sum() == review.interruptions > 300
    x, y = labelled(above, "Productive").get_paths()[0].vertices.T
    x = x - x.min()
    area = abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
    assert area / x.max() == approx(played.spent["productive"] / played.wall, abs=0.02)
