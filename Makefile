PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# Real TensorRT packages that import without a GPU. Each gets a folder of its own in the
# environment, where only tests/libraries looks.
LIBRARIES := tensorrt-lean-cu13-11 tensorrt-rtx-cu13-1.7
# These have no wheels for Python 3.14.
OLDER_LIBRARIES := tensorrt-lean-cu13-10.16 tensorrt-rtx-cu13-1.4
NVRTC := $(VENV)/libraries/nvidia-cuda-nvrtc-cu11-11.8.89

SIDE_BY_SIDE := --numprocesses auto --maxprocesses 4 --dist worksteal
# Many tests start a process, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# A compiled install beside the editable one. `$(ON_COMPILED) MODULE` finds it first, and from
# Python 3.11 on, so do the processes that the module starts. A script's own folder is then not on
# its path, so the examples' is added.
COMPILED := $(abspath $(VENV))/compiled
ON_COMPILED := PYTHONSAFEPATH=1 PYTHONPATH=$(COMPILED):$(CURDIR):$(CURDIR)/examples \
	$(BIN)/python -c 'import runpy, sys; \
	sys.path = [folder for folder in sys.path if folder]; \
	runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)'
TEST_COMPILED := $(ON_COMPILED) pytest -q -o pythonpath= --import-mode=append

.PHONY: compiled test-compiled demo demo-images examples test test-gpu memcheck lint libraries older-libraries kernels benchmarks

demo: examples
	$(BIN)/python examples/search_text.py $(ARGS)

demo-images: examples
	$(BIN)/python examples/classify_images.py $(ARGS)

examples: $(VENV)/has-examples $(VENV)/has-gpu

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q $(SIDE_BY_SIDE) $(ARGS)

compiled: $(VENV)/ready
	$(PIP) --no-deps --upgrade --target $(COMPILED) .
	cd $(COMPILED) && $(abspath $(BIN))/python -c \
		'from asynctrt.admission.state import IS_COMPILED; assert IS_COMPILED'

test-compiled: $(VENV)/has-test compiled
	$(TEST_COMPILED) $(SIDE_BY_SIDE) $(ARGS)

test-gpu: $(VENV)/has-test $(VENV)/has-gpu compiled
	$(TEST_COMPILED) -m gpu $(ARGS)

# Some tests make CUDA calls fail on purpose, and host backtraces would keep Python objects alive.
memcheck: $(VENV)/has-test $(VENV)/has-gpu
	UNDER_COMPUTE_SANITIZER=1 compute-sanitizer --error-exitcode 1 \
		--report-api-errors no --show-backtrace device \
		$(BIN)/python -m pytest -q -m gpu -k "not trio and not uvloop and not another_librar" \
		tests/memory tests/pool/test_in_place.py tests/pool/test_outputs.py tests/vision

# The server is for Linux only.
lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 \
		--exclude '^asynctrt/server/' --follow-imports silent
	$(BIN)/lint-imports

libraries: $(LIBRARIES:%=$(VENV)/libraries/%)
	@if $(BIN)/python -c 'import sys; sys.exit(sys.version_info >= (3, 14))'; \
	then $(MAKE) --no-print-directory older-libraries; \
	else echo "Left out, for want of wheels for this Python: $(OLDER_LIBRARIES)"; fi

older-libraries: $(OLDER_LIBRARIES:%=$(VENV)/libraries/%)

kernels: $(NVRTC)
	$(BIN)/python .ci/compile_kernels.py $(NVRTC) $(ARGS)

benchmarks: $(VENV)/has-test $(VENV)/has-gpu compiled
	$(ON_COMPILED) tests.benchmarks $(VENV)/models

$(VENV)/ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("Python 3.10 or later is needed; try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"
	$(PIP) --editable ".[cpu]"
	@touch $@

$(VENV)/has-gpu: $(VENV)/ready
	@wanted=$$($(BIN)/python examples/gpu_requirements.py) && if [ -n "$$wanted" ]; then \
		echo "Installing TensorRT for this GPU: $$wanted"; set -f; $(PIP) $$wanted && touch $@; fi

$(VENV)/has-test: $(VENV)/ready
	$(PIP) --editable ".[cpu,serve]" --group test
	@touch $@

$(VENV)/has-%: $(VENV)/ready
	$(PIP) --group $*
	@touch $@

$(VENV)/libraries/%: | $(VENV)/ready
	$(PIP) --target $@.part "$(subst -cu11-,-cu11==,$(subst -cu13-,-cu13==,$*)).*"
	@mv $@.part $@
