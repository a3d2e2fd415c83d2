# Every target makes its virtual environment first. To choose versions:
#     make test PYTHON=python3.12 TORCH=2.10.0 VENV=.venv-old
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
# What takes CUDA tensors has an environment of its own, since an index may serve TORCH as a CPU build.
CUDA_TORCH ?= 2.14.1
CUDA_VENV ?= .venv-cuda
# So has `make bench-libraries`, for the libraries that it measures.
LIBRARY_VENV ?= .venv-libraries
# Extra options for the target's program: make test ARGS="-k softmax"
ARGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install "torch==$(TORCH)" --editable
# A stamp file records each finished install, so that only a new pyproject.toml or TORCH repeats it.
STAMP := $(VENV)/installed-torch-$(TORCH)
# Workers fill the cores, so each takes one thread.
pytest_with = OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 $(1) -m pytest --numprocesses auto --dist worksteal
PYTEST := $(call pytest_with,$(BIN)/python)
CUDA_STAMP := $(CUDA_VENV)/installed-torch-$(CUDA_TORCH)
# That environment takes tracecomp from the checkout, and its packages come without bytecode.
CUDA_PYTHON := PYTHONPATH=. PYTHONDONTWRITEBYTECODE= $(CUDA_VENV)/bin/python
HAS_GPU := $(shell nvidia-smi --list-gpus 2> /dev/null | grep -m 1 -o '^GPU')
BENCH_GROUPS ?= kernels models field steps latency
BENCH_DIR ?= build/bench
# Python version : torch version
MATRIX ?= 3.11:2.13.0 3.11:2.14.1 3.12:2.10.0 3.13:2.13.0

.PHONY: help demo test test-cuda lint notebook opinfo gpu-check test-nvfuser bench bench-libraries matrix

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-16s %s\n", $$1, $$2 }' Makefile

demo: $(if $(HAS_GPU),$(CUDA_STAMP),$(STAMP)-base) ## Train a small GPT, compiled and eagerly, on the GPU if there is one
	$(if $(HAS_GPU),$(CUDA_PYTHON),$(BIN)/python) -W "ignore:Failed to initialize NumPy" examples/demo.py $(ARGS)

test: $(STAMP)-dev ## Run the tests
	$(PYTEST) $(ARGS)

test-cuda: $(CUDA_STAMP) ## Test on CUDA tensors: on the GPU if there is one, and otherwise on a simulator
	$(CUDA_PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || plugin="-p simulator"; \
	$(call pytest_with,$(CUDA_PYTHON)) $$plugin tests/cuda $(ARGS)

lint: $(STAMP)-dev ## Check style, format and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebook: $(STAMP)-notebook ## Open the notebooks in JupyterLab
	$(BIN)/jupyter lab notebooks $(ARGS)

opinfo: $(STAMP)-dev ## Test every operator in torch's OpInfo table
	TRACECOMP_OPINFO=all $(PYTEST) tests/test_opinfo.py $(ARGS)

gpu-check: $(CUDA_STAMP) ## Check the GPU executors on this machine's GPU
	$(CUDA_PYTHON) benchmarks/gpu_check.py $(ARGS)

test-nvfuser: ## Test the nvFuser executor, in an environment of its own
	scripts/test_nvfuser.sh $(ARGS)

bench: $(STAMP)-dev ## Compare with eager mode and torch.compile; write figures, tables and charts
	mkdir -p $(BENCH_DIR)
	for group in $(BENCH_GROUPS); do \
	    $(BIN)/python benchmarks/compare.py $$group --json $(BENCH_DIR)/$$group.json $(ARGS) && \
	    $(BIN)/python benchmarks/chart.py $(BENCH_DIR)/$$group.json || exit 1; \
	done

bench-libraries: $(LIBRARY_VENV)/installed ## Run a job from each of nine libraries; needs espeak-ng
	PYTHONPATH=$(CURDIR) $(LIBRARY_VENV)/bin/python benchmarks/libraries.py $(ARGS)

# PYENV_VERSION makes pyenv's shims find each Python, and does nothing without pyenv.
matrix: ## Run the tests on each supported pair of Python and torch
	@failed=; for pair in $(MATRIX); do \
	    python=$${pair%:*}; torch=$${pair#*:}; \
	    PYENV_VERSION=$$python $(MAKE) test PYTHON=python$$python TORCH=$$torch \
	        VENV=.venv-python$$python-torch$$torch || failed="$$failed $$pair"; \
	done; \
	test -z "$$failed" || { echo "Failed (Python:torch):$$failed"; exit 1; }

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(CUDA_STAMP): tests/cuda/requirements.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet --no-compile "torch==$(CUDA_TORCH)" --requirement $<
	@rm -f $(CUDA_VENV)/installed-torch-*; touch $@

$(LIBRARY_VENV)/installed: benchmarks/library_requirements.txt
	$(PYTHON) -m venv $(LIBRARY_VENV)
	$(LIBRARY_VENV)/bin/python -m pip install --requirement $<
	@touch $@

$(STAMP)-base: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@$(record_install)

$(STAMP)-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) ".[$*]"
	@$(record_install)

# The install replaced any other version of torch, so that version's stamps no longer hold.
# Python is left to compile an editable install itself, and PYTHONDONTWRITEBYTECODE has it do so on each import.
record_install = $(BIN)/python -m compileall -q tracecomp tracecomp/transforms/ tracecomp/executors/; \
    find $(VENV) -maxdepth 1 -name 'installed-torch-*' ! -name '$(notdir $(STAMP))-*' -delete; touch $@
