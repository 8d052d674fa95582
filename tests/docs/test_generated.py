"""Generated files are what their generators make."""

import json

from benchmarks import page as benchmark_page
from benchmarks.synthetic import example_text
from tests.docs.pages import ROOT


def test_the_example_is_what_its_generator_makes():
    example = (ROOT / "examples/generated-sacct.txt").read_text().splitlines()
    assert example == example_text().splitlines()


def test_the_benchmark_page_is_generated_and_states_all_nine_items():
    assert benchmark_page.PAGE.read_text("utf-8") == benchmark_page.text()
    documents = [json.loads(file.read_text()) for file in benchmark_page.RESULTS.iterdir()]
    statuses = [
        item["status"] for document in documents for item in document["disclosure"].values()
    ]
    assert statuses == ["disclosed"] * 9 * 5
