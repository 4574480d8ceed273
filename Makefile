# The targets set up what they need in .venv, with JAX's CPU build.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo test test-long lint accelerator-check

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python -m experiments.demo

test: $(READY)
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

test-long: $(READY)
	$(BIN)/python -m pytest -m long

# This one installs nothing: it uses your own Python, which has JAX for your GPU or TPU.
accelerator-check:
	$(PYTHON) -m experiments.accelerator_check $(if $(DATA),--data="$(DATA)") $(FLAGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
