"""Through Prometheus' own promtool."""

import shutil
import subprocess
import time
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import checkpace
from tests.support.runs import DAY, Job, Life
from tests.support.services import require

RULES = Path(__file__).parents[2] / "examples/alerts.yml"


def promtool(*words, text=None):
    require(shutil.which("promtool"), "Prometheus is not installed")
    done = subprocess.run(["promtool", *words], input=text, capture_output=True, text=True)
    assert not done.returncode, done.stdout + done.stderr


def samples(path):
    families = text_string_to_metric_families(path.read_text())
    return [sample for family in families for sample in family.samples]


def test_promtool_takes_the_metrics_whatever_the_run_is_called(ledger, plan, tmp_path):
    path = ledger([Life(9000), Life(9000, "finished")], name='a"} 1\n\\b')
    review = checkpace.review(path, plan=plan(), prometheus=(out := tmp_path / "run.prom"))
    promtool("check", "metrics", text=out.read_text())
    found = samples(out)
    assert {sample.labels["run"] for sample in found} == {str(path).replace("\n", "\\n")}
    values = {sample.name: sample.value for sample in found}
    assert values["checkpace_goodput_ratio"] == review.goodput
    parts = [sample.value for sample in found if sample.name == "checkpace_time_seconds"]
    assert sum(parts) == pytest.approx(review.wall_s)


@pytest.mark.parametrize(
    ("lives", "every", "firing"),
    [
        ([Life(DAY)], 180, []),
        ([Life(DAY)], 10**6, ["CheckpointStale"]),
        ([Life(DAY), Life(DAY, ranks=4)], 180, ["PlanDrifted"]),
        ([Life(DAY), Life(DAY, "finished", ranks=4)], 10**6, []),
    ],
)
def test_the_example_alerts(ledger, plan, tmp_path, lives, every, firing):
    now = time.time()
    path = ledger(lives, Job(every=every), start=now - len(lives) * (DAY + 600) + 600)
    checkpace.review(path, plan=plan(), prometheus=(out := tmp_path / "run.prom"))
    series = []
    for sample in samples(out):
        labels = ",".join(f'{key}="{text}"' for key, text in sample.labels.items())
        # promtool's clock starts at zero.
        value = sample.value - now if "timestamp" in sample.name else sample.value
        series.append(
            {"series": f"{sample.name}{{{labels}}}", "values": " ".join([f"{value:f}"] * 100)}
        )

    def expect(minute, names):
        return {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing",severity=~"page|ticket"})',
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names],
        }

    test = {"interval": "1m", "input_series": series, "promql_expr_test": [expect(10, firing)]}
    (tmp_path / "test.yml").write_text(yaml.dump({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")
