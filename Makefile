# Every target but those of `gpu` installs what it needs into .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
RANKS ?= 2
PORT ?= 29500
BIN := $(VENV)/bin

GPU_PARTS := gpu-1b gpu-1b-grpo gpu-kernels gpu-training gpu-1b-of-8 gpu-1b-offload gpu-tests
OUT ?= results

# pyenv builds Python without profile-guided optimization, and tracing then takes a quarter longer.
# So .venv gets the system's build of the same version, if that is complete and PYTHON is not given.
VERSIONED = $(shell $(PYTHON) -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
COMPLETE = /usr/bin/$(VERSIONED) /usr/include/$(VERSIONED)/Python.h /usr/lib/$(VERSIONED)/ensurepip
HAS_SYSTEM_PYTHON = $(filter 3,$(words $(wildcard $(COMPLETE))))
VENV_PYTHON = $(PYTHON)
ifeq ($(origin PYTHON),file)
VENV_PYTHON = $(if $(HAS_SYSTEM_PYTHON),/usr/bin/$(VERSIONED),$(PYTHON))
endif

# pip would compile every module that it installs. Python compiles those in use, and keeps them.
INSTALL := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest host-device quick lint benchmark gpu $(GPU_PARTS)

demo: $(VENV)/.examples
	OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} $(BIN)/torchrun --nproc-per-node $(RANKS) \
		--master-addr 127.0.0.1 --master-port $(PORT) examples/finetune.py $(ARGS)

test:
	$(MAKE) --jobs 2 lint pytest

# A second worker fills the time in which the first runs one rank, or waits for one.
pytest: $(VENV)/.test host-device
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

# It needs only torch, so it builds while pip installs the rest.
host-device: | $(BIN)/torchrun
	$(BIN)/python -m tests.hostcuda

quick: $(VENV)/.test
	$(BIN)/pytest --quick --ignore tests/gpu --numprocesses 2 --dist worksteal $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

# These run from the checkout with the Python that is there: no install, no network. Each part runs
# alone too, and writes to a folder of its own as it goes. One that fails does not stop the others.
gpu:
	$(MAKE) --keep-going --jobs 1 $(GPU_PARTS)

gpu-training: TESTS := tests/gpu/test_training.py tests/gpu/test_optimizer.py tests/gpu/test_kernels.py
gpu-tests: TESTS = tests/gpu $(addprefix --ignore=tests/gpu/test_,training.py optimizer.py kernels.py)
gpu-training gpu-tests:
	mkdir -p $(OUT)/$@
	bash -o pipefail -c '$(PYTHON) -u -m pytest -v --junitxml $(OUT)/$@/tests.xml $(TESTS) \
		| tee $(OUT)/$@/tests.log'

ON_GPU = $(PYTHON) -m benchmarks --device cuda --ranks 1 --bf16 --out $(OUT)/$@

gpu-kernels:
	$(ON_GPU) --measure kernels update $(ARGS)

gpu-1b gpu-1b-of-8 gpu-1b-offload: gpu-%:
	$(ON_GPU) --workloads $* --measure speed prediction --rounds 5 \
		--contenders zerograph fsdp2-expert fsdp2-expert-chunked $(ARGS)

gpu-1b-grpo:
	$(ON_GPU) --workloads 1b-grpo --measure speed --rounds 5 \
		--contenders zerograph fsdp2-expert fsdp2-expert-packed $(ARGS)

$(BIN)/torchrun:
	$(VENV_PYTHON) -m venv $(VENV)
	$(INSTALL) "$(TORCH)"

# One stamp for each extra of pyproject.toml.
$(VENV)/.examples $(VENV)/.test $(VENV)/.benchmarks: $(VENV)/.%: pyproject.toml | $(BIN)/torchrun
	$(INSTALL) --editable ".[$*]"
	touch $@
