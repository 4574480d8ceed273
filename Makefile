# The targets set up what they need in .venv, with JAX's CPU build.
PYTHON_VERSION := $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# By default xdist leaves the files with the fewest tests until last, and those are the slowest.
PARALLEL := --numprocesses=2 --dist=loadfile --no-loadscope-reorder
# Most tests spend their time compiling tiny programs. The marked ones run optimised code.
UNOPTIMISED := XLA_FLAGS=--xla_backend_optimization_level=0
CUDA := $(VENV)/cuda-compiler
GPU_TESTS := PYTHONPATH=$(CUDA) TF_CPP_MIN_LOG_LEVEL=2 $(BIN)/python -m pytest --confcutdir=tests/gpu tests/gpu

.PHONY: install demo test test-slow test-all test-long gpu-compile lint reference accelerator-check

install: $(READY)

$(READY): PYTHON ?= python$(PYTHON_VERSION)
$(READY): pyproject.toml .python-version
	@$(PYTHON) --version 2>/dev/null | grep -qF ' $(PYTHON_VERSION).' || { \
		echo "co_jax needs Python $(PYTHON_VERSION), as Grain has no build for a later one, and $(PYTHON) is missing or another version." \
		"Install it (uv python install $(PYTHON_VERSION)), or name it: make PYTHON=/path/to/python" >&2; exit 1; }
	@test ! -d $(VENV)/lib || test -d $(VENV)/lib/python$(PYTHON_VERSION) || { \
		echo "$(VENV) has another Python than $(PYTHON_VERSION). Delete it, and repeat this command." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python -m experiments.demo

# The quick tests, which need only the install. tests/slow.txt lists the others.
test: $(READY)
	$(UNOPTIMISED) $(BIN)/python -m pytest $(PARALLEL) -m 'not slow and not long'

# The rest of what CI runs: processes, PyTorch and the peers, real data, the browser and LaTeX.
test-slow: $(READY)
	$(UNOPTIMISED) $(BIN)/python -m pytest $(PARALLEL) -m 'slow and not long and not optimised'
	$(BIN)/python -m pytest -m optimised

test-all: test
	$(MAKE) test-slow

test-long: $(READY) $(CUDA)/.installed
	$(BIN)/python -m pytest -m long
	$(GPU_TESTS) -m long

# XLA's GPU compiler, without CUDA's libraries. It is kept apart, or JAX would look for a GPU.
$(CUDA)/.installed: $(READY)
	rm -rf $(CUDA)
	version=$$($(BIN)/python -c 'import jaxlib.version as v; print(v.__version__)') && \
	$(BIN)/python -m pip install --quiet --no-deps --target=$(CUDA) \
		jax-cuda12-pjrt==$$version jax-cuda12-plugin==$$version nvidia-cuda-nvcc-cu12
	touch $@

gpu-compile: $(CUDA)/.installed
	$(GPU_TESTS) --capture=no $(FLAGS)

# This one installs nothing: it uses your own Python, which has JAX for your GPU or TPU.
accelerator-check: PYTHON ?= python3
accelerator-check:
	$(PYTHON) -m experiments.accelerator_check $(if $(DATA),--data="$(DATA)") $(FLAGS)

reference: $(READY)
	$(BIN)/python docs/make_reference.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/deptry co_jax experiments examples
