PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-slow lint bench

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

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing hardneg into .venv. The first time takes a few minutes."
	$(INSTALL) .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing hardneg and its test tools into .venv. The first time takes a few minutes."
	$(INSTALL) '.[dev]'
	@touch $@ .venv/.base
