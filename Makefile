PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: install demo test test-slow test-gpu lint

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit("clinmm needs Python 3.11 or newer: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q clinmm server client  # As pip does, but for an editable install.
	touch $@

demo: $(READY)
	$(BIN)/clinmm simulate demo

test: $(READY)
	$(PYTEST) -m 'not slow'
	@echo 'Left out: the longest studies, and the tests on real data, on networks of real processes and on fresh installs. `make test-slow` runs them.'

test-slow: $(READY)
	$(PYTEST) -m slow

test-gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py
	$(PYTEST) --dist load -m 'not slow' tests/gpu tests/own/test_self_test.py \
		$(addprefix tests/privacy/test_,sensitivity.py every_query.py buckets.py clipping.py gate.py randomness.py)
	$(BIN)/python benchmarks/step.py plain

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
