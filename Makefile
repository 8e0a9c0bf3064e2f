PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := store extract captioner pipelines cli
# A strict editable install links each file, so it is repeated when a folder gains or loses one.
SOURCE_FOLDERS := $(shell find $(PACKAGES) -type d -not -name __pycache__)
EDITABLE := --config-settings editable_mode=strict -e

.PHONY: install lint test

install: $(VENV)/.linked

$(VENV)/.dependencies: setup.cfg pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip setuptools
	$(BIN)/pip install --quiet $(EDITABLE) '.[dev]'
	touch $@

$(VENV)/.linked: $(VENV)/.dependencies $(SOURCE_FOLDERS)
	$(BIN)/pip install --quiet --no-deps --no-build-isolation $(EDITABLE) .
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(addprefix -p featshard.,$(PACKAGES))
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest
