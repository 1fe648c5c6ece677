PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
INSTALLED := .venv/.installed
INSTALLED_DEV := .venv/.installed-dev

.PHONY: demo test test-all gpu-check lint benchmark

demo: $(INSTALLED)
	$(BIN)/python tools/train_net.py --config configs/coco_r18.yaml $(if $(value DATA),--data "$$DATA")

test: $(INSTALLED_DEV)
	$(PYTEST) -m 'not slow'

test-all: test
	$(PYTEST) -m 'slow and not cuda'
	SIMULATED_GPUS=3 $(PYTEST) -m cuda

gpu-check: $(INSTALLED_DEV)
	$(BIN)/python -m benchmarks gpu_check $(PARTS)

lint: $(INSTALLED_DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(INSTALLED_DEV)
	$(BIN)/pip install -e '.[compare]'
	$(BIN)/python -m benchmarks compare --data "$${DATA:-datasets}"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

$(INSTALLED_DEV): pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ $(INSTALLED)
