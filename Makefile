PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-emulated lint

demo: .venv/installed
	$(BIN)/dspine-build --output demo.dspine
	$(BIN)/dspine generate --model demo.dspine --show-drafts --max-tokens 200 "Write a Python function that reverses a string."

test: .venv/installed .venv/triton .venv/oldest-triton .venv/torch-tensorrt
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup

test-emulated: .venv/installed
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup -m gpu --emulate-gpu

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

# The oldest Triton compiler that pyproject.toml allows, which the tests also put the kernels through.
.venv/oldest-triton: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ triton==3.6.0

# Torch-TensorRT's lowering and converters, for the tests. Its C++ runtime loads only beside a CUDA build of PyTorch,
# and the package works without it.
.venv/torch-tensorrt: constraints.txt | .venv/installed
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --constraint constraints.txt --target $@ torch-tensorrt dllist psutil
	rm -r $@/torch_tensorrt/lib
