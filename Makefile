PYTHON ?= python3
BIN := .venv/bin
ENV := .venv/.installed

.PHONY: demo test lint bench

demo: $(ENV)
	$(BIN)/python examples/flow_posterior.py
	$(BIN)/python examples/score_masks.py

test: $(ENV)
	$(BIN)/python -m pytest -q -n 2 $(ARGS)

lint: $(ENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(ENV)
	$(BIN)/python -m benchmarks $(ARGS)

$(ENV): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
