PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-quick docs lint format benchmark gpu-check

demo: $(VENV)/.installed
	$(BIN)/lightning_xai demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

test-quick: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile @tests/quick.txt

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# For example: make benchmark ARGS="gradcam ig --images photos"
benchmark: $(VENV)/.installed-benchmarks
	PYTHONPATH=$(VENV)/peers $(BIN)/python -m benchmarks $(ARGS)

gpu-check: $(VENV)/.installed-benchmarks
	PYTHONPATH=$(VENV)/peers $(BIN)/python -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ $(VENV)/.installed

# quantus asks for a second OpenCV, which would overwrite ours. The extra has its other needs.
$(VENV)/.installed-benchmarks: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[benchmarks]'
	$(BIN)/python -m pip install --no-deps --upgrade --target $(VENV)/peers quantus==0.6.0
	touch $@ $(VENV)/.installed
