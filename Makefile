# PYTHON only installs uv, so any version does. uv then finds or fetches the Python in .python-version.
PYTHON ?= python3
BIN := .venv/bin
OWN_UV := .uv/bin/uv
UV := $(shell uv --version >/dev/null 2>&1 && echo uv || echo $(OWN_UV))
NEEDS_UV := $(filter $(OWN_UV),$(UV))
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable

.PHONY: demo test test-slow lint bench docs constraints

demo: .venv/.base
	$(BIN)/hardneg train earth

test: lint
	$(BIN)/pytest -q

test-slow: .venv/.dev
	$(BIN)/pytest -q -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.dev
	$(BIN)/python benchmarks/search.py
	$(BIN)/python benchmarks/refresh.py
	$(BIN)/python benchmarks/methods.py
	$(BIN)/python benchmarks/awkward.py
	$(BIN)/python benchmarks/mine.py
	$(BIN)/python benchmarks/features.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/trials.py

docs: .venv/.dev
	$(BIN)/python docs/build_api.py

# Moves every library to its latest release.
constraints: | $(NEEDS_UV)
	echo "# The versions that 'make' installs. 'make constraints' writes this file." > constraints.new
	$(UV) pip compile --quiet --all-extras --no-header --no-annotate pyproject.toml >> constraints.new
	mv constraints.new constraints.txt

# From outside this folder, since pyenv refuses to run python3 here unless it has the version in .python-version.
$(OWN_UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

.venv/.python: .python-version | $(NEEDS_UV)
	$(UV) venv --quiet --clear --seed .venv
	@touch $@

.venv/.base: pyproject.toml constraints.txt .venv/.python | $(NEEDS_UV)
	@echo "Installing hardneg into .venv. The first time takes a minute or two."
	$(INSTALL) .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt .venv/.python | $(NEEDS_UV)
	@echo "Installing hardneg and its test tools into .venv. The first time takes a minute or two."
	$(INSTALL) '.[dev]'
	@touch $@ .venv/.base
