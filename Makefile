PYTHON ?= python3
# `make test TORCH=2.11.0` runs in an environment of its own.
USUAL_TORCH := 2.13.0
TORCH ?= $(USUAL_TORCH)
VENV := .venv$(if $(filter $(USUAL_TORCH),$(TORCH)),,-$(TORCH))
BIN := $(VENV)/bin
ENV := $(VENV)/.installed

.PHONY: demo test test-all lint docs bench gpu-report

demo: $(ENV)
	$(BIN)/python examples/flow_posterior.py
	$(BIN)/python examples/score_masks.py

# Two workers with a thread each. Keeping the bytecode saves each of them compiling the tests.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n 2 --dist worksteal

test: $(ENV)
	$(PYTEST) $(ARGS)

test-all: $(VENV)/vision
	$(PYTEST) --all $(ARGS)

lint: $(ENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(ENV)
	$(BIN)/mkdocs build --strict

bench: $(ENV)
	$(BIN)/python -m benchmarks $(ARGS)

gpu-report: $(ENV)
	$(BIN)/python -m benchmarks.gpu_report $(ARGS)

# timm and torchvision, for the sweep of architectures. They lie apart, since Transformers would
# import them, and torchvision's usual build does not import beside a torch for the CPU alone.
$(VENV)/vision: $(ENV)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $@ "timm>=1.0.20" \
		"torchvision<0.$$(($(word 2,$(subst ., ,$(TORCH))) + 16))"
	touch $@

$(ENV): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==$(TORCH)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" torch==$(TORCH)
	touch $@
