PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/dspine-build --output demo.dspine
	$(BIN)/dspine generate --model demo.dspine --show-drafts --max-tokens 200 "Write a Python function that reverses a string."

test: .venv/installed .venv/triton
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --prefer-binary --constraint constraints.txt --editable '.[bench,dev,rtx]'
	touch $@

# A real tritonserver, and the NumPy that its Python backend needs. `dspine serve --triton` looks here.
.venv/triton: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ nvidia-pytriton==0.7.0 numpy==1.26.4
