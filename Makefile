# The targets set up what they need in .venv, with JAX's CPU build.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# By default xdist leaves the files with the fewest tests until last, and those are the slowest.
PARALLEL := --numprocesses=2 --dist=loadfile --no-loadscope-reorder
# Most tests spend their time compiling tiny programs. The marked ones run optimised code.
UNOPTIMISED := XLA_FLAGS=--xla_backend_optimization_level=0
LOWEST := .venv-lowest
CUDA := $(VENV)/cuda-compiler
GPU_TESTS := PYTHONPATH=$(CUDA) TF_CPP_MIN_LOG_LEVEL=2 $(BIN)/python -m pytest --confcutdir=tests/gpu tests/gpu

.PHONY: install demo test test-slow test-all test-long test-lowest gpu-compile lint reference accelerator-check

install: $(READY)

$(READY): pyproject.toml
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
	$(MAKE) test-lowest

# The tests, on the lowest versions that pyproject.toml allows. Those that need PyTorch skip.
# --seed brings today's setuptools, where `python -m venv` may bring an old one that hides faults.
# Wheels only, since an old version may not build on a new Python; promise has no wheel.
test-lowest: $(READY)
	$(BIN)/uv venv --clear --seed --python=$(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --python=$(LOWEST) --resolution=lowest-direct \
		--only-binary=:all: --no-binary=co_jax,promise --editable '.[dev]'
	CO_JAX_FORBID_SKIPS= $(LOWEST)/bin/python -m pytest $(PARALLEL)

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
accelerator-check:
	$(PYTHON) -m experiments.accelerator_check $(if $(DATA),--data="$(DATA)") $(FLAGS)

reference: $(READY)
	$(BIN)/python docs/make_reference.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/deptry co_jax experiments examples
