# Every target but `gpu` installs what it needs into .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
RANKS ?= 2
PORT ?= 29500
BIN := $(VENV)/bin

.PHONY: demo test lint benchmark gpu

demo: $(VENV)/.examples
	OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} $(BIN)/torchrun --nproc-per-node $(RANKS) \
		--master-addr 127.0.0.1 --master-port $(PORT) examples/finetune.py $(ARGS)

# A second worker fills the time in which the first runs one rank, or waits for one.
test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

# Runs from the checkout with the Python that is there: no install, no network.
gpu:
	$(PYTHON) -m pytest tests/gpu -k "not cpu"
	$(PYTHON) -m benchmarks --device cuda --bf16 --workloads accumulate single spare $(ARGS)

$(BIN)/torchrun:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"

# One stamp for each extra of pyproject.toml.
$(VENV)/.examples $(VENV)/.test $(VENV)/.benchmarks: $(VENV)/.%: pyproject.toml | $(BIN)/torchrun
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
