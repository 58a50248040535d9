PYTHON ?= python3
VENV ?= .venv
# Left unquoted where it is used, so that it can carry pip's options, such as the index of a CPU build.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
# The tests start hundreds of processes, and each would compile ddpfix again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-gpu lint bench sweep matrix

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	touch $@

$(VENV)/.demo: $(VENV)/.torch pyproject.toml
	$(BIN)/pip install --quiet --editable . pytorch-pretrained-bert
	touch $@

$(VENV)/.dev: $(VENV)/.torch pyproject.toml
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/.libraries: $(VENV)/.dev
	$(BIN)/pip install --quiet --editable '.[libraries]'
	touch $@

demo: $(VENV)/.demo
	$(BIN)/python examples/legacy_bert.py

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2

test-long: $(VENV)/.libraries
	$(BIN)/pytest -m long

test-gpu: $(VENV)/.dev
	$(BIN)/pytest tests/gpu --real-gpus

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/pip install --quiet matplotlib
	$(BIN)/python benchmarks/step_table.py --chart docs/step-times.svg
	$(BIN)/python benchmarks/host_messages.py
	$(BIN)/python benchmarks/script_step.py
	$(BIN)/python benchmarks/drift_check.py --rounds 480
	$(BIN)/python benchmarks/gpu_memory.py
	$(BIN)/python benchmarks/checkpoint_memory.py
	$(BIN)/python benchmarks/prepare_time.py
	$(BIN)/python benchmarks/verify_time.py
	$(BIN)/python benchmarks/verify_script_time.py
	$(BIN)/python benchmarks/verify_script_time.py --bert-base --rounds 1
	$(BIN)/python benchmarks/step_size.py

sweep: $(VENV)/.dev
	$(BIN)/python -m sweeps.transformers_models
	$(BIN)/python -m sweeps.libraries
	$(BIN)/python -m sweeps.vision_and_graphs
	$(BIN)/python -m sweeps.checkpoints
	$(BIN)/python -m sweeps.findings

matrix: $(VENV)/.torch
	$(BIN)/pip install --quiet tox
	$(BIN)/tox
