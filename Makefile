PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/dspine-build --output demo.dspine
	$(BIN)/dspine generate --model demo.dspine --show-drafts --max-tokens 200 "Write a Python function that reverses a string."

test: .venv/installed
	$(BIN)/pytest -n auto --maxprocesses 4

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --prefer-binary --constraint constraints.txt --editable '.[bench,dev,rtx]'
	touch $@
