PYTHON ?= python3
# These tests aim kills at moments or time planted delays, so they have the machine to themselves.
ALONE = test_timed_drills or planted_costs

.PHONY: demo test test-thorough test-all test-oldest test-oldest-extras quick lint generated bench

demo: .venv/base
	.venv/bin/checkpace plan examples/generated-sacct.txt --gpus 256 \
		--save 90s --restore 5m --current 15m --size 800GB --keep 2

# By default the files with few tests go last. They are the slow ones, and would leave a core idle.
PYTEST = .venv/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: .venv/dev
	$(PYTEST) -m "not (long or thorough)" -k "not ($(ALONE))"
	.venv/bin/pytest -m "not (long or thorough)" -k "$(ALONE)"

test-thorough: .venv/dev
	$(PYTEST) -m "thorough and not long"

test-all: test test-thorough
	.venv/bin/pytest -m long

test-oldest: .venv/bin/uv
	.ci/oldest base

test-oldest-extras: .venv/bin/uv
	.ci/oldest extras

quick: .venv/dev
	$(PYTEST) -m "not (slow or thorough or long)"

lint: .venv/dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

generated: .venv/dev
	.venv/bin/python -m tests.package.keywords
	.venv/bin/python -m tests.package.schemas
	.venv/bin/python -m tests.docs.reference

bench: .venv/dev
	.venv/bin/python -m benchmarks

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable .
	touch $@

# Apart from the dev extra, so that test-oldest need not wait for PyTorch.
.venv/bin/uv: | .venv/base
	.venv/bin/python -m pip install --quiet uv

.venv/dev: .venv/base
	.venv/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@
