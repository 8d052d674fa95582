"""What the charts draw, against formulas, lifelines and a run's own books."""

import json

import numpy as np
import pytest
from lifelines import KaplanMeierFitter, WeibullFitter
from pytest import approx

import checkpace
from checkpace._report.html import charts
from tests.report.documents import DOCUMENTS, edited, named_log, reviewed
from tests.support.logs import lives
from tests.support.runs import DAY, HOUR, Job


@pytest.fixture
def drawn(monkeypatch):
    """Report on a document, and give each chart's panels by its title."""
    found, finished = {}, charts.finished

    def keep(axes, title, *rest, **options):
        found[title] = axes
        return finished(axes, title, *rest, **options)

    def draw(document):
        checkpace.report(document)
        return found

    monkeypatch.setattr(charts, "finished", keep)
    return draw


def labelled(axes, label):
    (found,) = [each for each in axes.get_children() if str(each.get_label()).startswith(label)]
    return found


def band_at(band, x):
    points = band.get_paths()[0].vertices
    return sorted(set(points[points[:, 0] == x, 1]))


def exact_loss(interval, mtbf, save, restore):
    """From Daly's (2006) expected wall time of a segment."""
    return 1 - interval / (mtbf * np.exp(restore / mtbf) * np.expm1((interval + save) / mtbf))


def test_the_loss_curve_its_parts_and_its_marks(drawn):
    plan = checkpace.plan(mtbf="8h", save="2m", restore="10m", current="10m")
    (axes,) = drawn(plan)["Loss against interval"]
    intervals, total = labelled(axes, "Total loss").get_data()
    assert total == approx(exact_loss(intervals, 8 * HOUR, 120, 600))
    parts = (labelled(axes, each).get_ydata() for each in ("Saving", "Rework", "Restore"))
    assert sum(parts) == approx(total)
    assert band_at(labelled(axes, "At half and twice"), 600) == approx(
        [exact_loss(600, each * HOUR, 120, 600) for each in (16, 4)]
    )
    marks = {each.get_text().split()[0]: each.xy[0] for each in axes.texts}
    assert marks == {"Adopted": plan.interval_s, "Current": 600}


def test_a_logs_band_is_its_95_percent_interval(drawn, write):
    log = write(lives(np.random.default_rng(0).exponential(8 * HOUR, 30)))
    plan = checkpace.plan(log, nodes=1, save="2m", downtime=0, model="exact")
    (axes,) = drawn(plan)["Loss against interval"]
    assert band_at(labelled(axes, "Across"), plan.interval_s) == approx(
        [exact_loss(plan.interval_s, each, 120, 0) for each in (plan.mtbf.high_s, plan.mtbf.low_s)]
    )


def test_limits_are_hatched_and_storage_is_drawn_apart(drawn):
    plan = checkpace.plan(mtbf="72h", save="2m", size="720GB", bandwidth="200MB/s", rpo="3h")
    found = drawn(plan)
    (axes,) = found["Loss against interval"]
    too_often, too_seldom = (labelled(axes, f"Ruled out by the {e}") for e in ("bandwidth", "RPO"))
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
    names = [each.get_text() for each in axes.get_yticklabels()]
    dots = {names[e.get_ydata()[0]]: e.get_xdata()[0] for e in axes.lines if e.get_marker() == "o"}
    log = tmp_path / "log"
    assert dots == approx(
        {"The whole log": fit.mtbf.mtbf_s}
        | {e: checkpace.fit(log, gpus=64, where=f"jobname={e}").mtbf.mtbf_s for e in "ab"}
    )
    for axes, cause in zip(found["The failure rate over time"], fit.causes.values(), strict=True):
        lines = axes.collections[0].get_segments()
        assert [(each[0, 0] * DAY, each[0, 1]) for each in lines] == [
            approx((each.from_s, each.events / each.expected)) for each in cause.periods
        ]


def test_every_sample_of_a_benchmark(drawn):
    bench = json.loads(DOCUMENTS["bench"].read_text())
    clocks = ("blocked_s", "added_s", "durable_s", "load_s", "restore_s")
    series = [each[clock] for each in bench["results"] for clock in clocks]
    series += [each[clock] for each in bench["limits"] for clock in ("copy_s", "write_s", "read_s")]
    timed = [s for each in [*series, bench["fresh"]["start_s"]] if each for s in each["samples"]]
    lines = [e for panels in drawn(DOCUMENTS["bench"]).values() for p in panels for e in p.lines]
    dots = [x for each in lines if each.get_label() == "One run" for x in each.get_xdata()]
    assert timed
    assert sorted(dots) == sorted(timed)


def test_a_recovery_that_strays_is_drawn_though_most_are_not(drawn, tmp_path):
    def stray(receipt):
        first = receipt["recoveries"][0]
        wrong = first | {"losses": [[step, loss + 0.25] for step, loss in first["losses"]]}
        receipt["recoveries"] = [first] * 9 + [wrong]

    above, below = drawn(edited("drill", tmp_path / "r.json", stray))["Loss against the reference"]
    reference = json.loads(DOCUMENTS["drill"].read_text())["reference"]["losses"]
    assert labelled(above, "Reference").get_xydata().tolist() == reference
    assert labelled(below, "10. After").get_ydata() == approx(0.25)
    assert labelled(below, "1. After").get_ydata() == approx(0)


def test_a_timeline_agrees_with_the_runs_books(drawn, tmp_path):
    played, review = reviewed(tmp_path, 12)
    found = drawn(review)
    bars = found["The attempts"][0]
    for label, part in (("Restore", "restore"), ("Rework", "rework")):
        widths = [np.ptp(each.vertices[:, 0]) for each in labelled(bars, label).get_paths()]
        assert len(widths) == 12
        assert sum(widths) * DAY == approx(played.spent[part], abs=12 * 30)
    (axes,) = found["Where the time went"]
    names = (each.get_text() for each in axes.get_yticklabels())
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
