# Each target does its own set-up in .venv. Python 3.11 or later is all that it needs.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench wheel clean

demo: .venv/has-base
	$(BIN)/lofarfa demo -o demo --overwrite
	@echo "Look at demo/summary.png"

test: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest -n auto --dist loadfile

bench: .venv/has-bench
	$(BIN)/python -m compileall -q lofarfa
	$(BIN)/python -m benchmarks

# Installs a built wheel, and this commit by its git URL, away from the checkout, and runs the demo in each.
wheel: .venv/has-base
	PYTHON=$(BIN)/python bash .ci/check-installs

clean:
	rm -rf .venv .peers demo results dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
