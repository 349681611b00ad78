# coremltools has wheels for these versions only, and macOS's own python3 is 3.9.
SUITS := import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))
PYTHON ?= $(shell for name in python3.13 python3.12 python3.11 python3; do \
	$$name -c '$(SUITS)' 2>/dev/null && echo $$name && break; done)
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST := $(VENV)-lowest
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: install demo test test-fast test-lowest lint pytest check-wheel check-device

install: $(VENV)/.installed

demo: install
	$(BIN)/quantlab run demo --out runs/demo

test: lint pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

pytest: install
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST)

test-fast: install
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) -m 'not slow'

test-lowest:
	$(call environment,$(LOWEST))
	$(LOWEST)/bin/python scripts/lowest_versions.py >$(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/constraints.txt --editable '.[dev]'
	OMP_NUM_THREADS=1 $(LOWEST)/bin/$(PYTEST) -m 'not slow'
	OMP_NUM_THREADS=1 $(LOWEST)/bin/$(PYTEST) tests/released/test_interface.py \
		tests/models/convert/test_streaming.py tests/tasks/embedding/test_embedding.py

check-device: install
	$(BIN)/python scripts/check_device.py $(ARGS)

check-wheel: install
	$(BIN)/python scripts/check_wheel.py

$(VENV)/.installed: pyproject.toml constraints.txt
	$(call environment,$(VENV))
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# torch goes first and alone, by its exact version, so that pip takes a local CPU build if it has one.
define environment
@$(or $(PYTHON),false) -c '$(SUITS)' 2>/dev/null || { \
	echo "quantlab needs Python 3.11, 3.12 or 3.13; install one, or name it with PYTHON=." >&2; exit 1; }
$(PYTHON) -m venv --clear $(1)
$(1)/bin/pip install --quiet $$(grep '^torch==' constraints.txt)
endef
