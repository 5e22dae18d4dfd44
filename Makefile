PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

# The CUDA kernels take most of the build, and are of no use without a GPU.
export FUSED_ACT_CUDA ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),,0)
INSTALLED := $(VENV)/installed-cuda$(FUSED_ACT_CUDA)

NATIVE := $(shell find csrc -type f)
FORMATTED := $(filter-out csrc/math/polynomials.h,$(NATIVE)) $(wildcard tests/support/shim.[ch]*)

.PHONY: run test sweep pretrained lint rebuild

run: $(INSTALLED)
	python -m fused_act info
	python -m fused_act check
	python -m fused_act bench

PYTEST := OMP_WAIT_POLICY=passive python -m pytest -n logical --maxprocesses 4 --dist worksteal

test: $(VENV)/test-tools $(INSTALLED)
	$(PYTEST)

sweep: $(VENV)/test-tools $(INSTALLED)
	cd tests && python -m support.sweep >../benchmarks/results/reach.txt
	tail -n 2 benchmarks/results/reach.txt
	cd tests && python -m support.random_modules
	$(PYTEST) --exhaustive

# Downloads five models.
pretrained: $(VENV)/test-tools $(INSTALLED)
	cd tests && python -m support.pretrained

lint: $(VENV)/test-tools $(VENV)/lint-tools
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(FORMATTED)

# Compiles only what has changed, where installing compiles everything.
rebuild: $(VENV)/test-tools
	python setup.py build_ext --inplace
	rm -f $(VENV)/installed* && touch $(INSTALLED)

$(VENV)/created:
	$(PYTHON) -m venv $(VENV)
	python -m pip install --upgrade "pip>=25.1" "setuptools>=70.1"
	python -m pip install torch numpy
	touch $@

$(VENV)/%-tools: $(VENV)/created pyproject.toml
	python -m pip install --group $*
	touch $@

$(INSTALLED): $(VENV)/created pyproject.toml setup.py $(NATIVE)
	python -m pip install --editable .
	rm -f $(VENV)/installed* && touch $@
