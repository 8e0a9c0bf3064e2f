# Ray and h5py have no builds for a newer Python yet.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
DETECTRON_ENV ?= .venv-detectron2
BIN := $(VENV)/bin
PACKAGES := store compute extract captioner pipelines service cli
# A strict editable install links each file, so it is repeated when a folder gains or loses one.
SOURCE_FOLDERS := $(shell find $(PACKAGES) -type d -not -name __pycache__)
EDITABLE := --config-settings editable_mode=strict -e
PIP_INSTALL := PYTHONWARNINGS=ignore $(BIN)/python -m pip install --quiet

.PHONY: install demo lint test test-detectron2 drill

install: $(VENV)/.linked

$(VENV)/.dependencies: setup.cfg pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) --upgrade pip setuptools
	$(PIP_INSTALL) --constraint constraints.txt $(EDITABLE) '.[dev]'
	touch $@

$(VENV)/.linked: $(VENV)/.dependencies $(SOURCE_FOLDERS)
	$(PIP_INSTALL) --no-deps --no-build-isolation $(EDITABLE) .
	touch $@

demo/photos: | install
	mkdir -p demo
	$(BIN)/python -c 'import pathlib, tests.support.photos as t; t.sample_photos(pathlib.Path("$@"))'

demo: demo/photos
	$(BIN)/featshard extract demo/photos -o demo/photos.store
	$(BIN)/featshard info demo/photos.store
	$(BIN)/featshard show demo/photos.store coffee -o demo/coffee.png
	@echo "Open demo/coffee.png to see the labelled boxes."

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(addprefix -p featshard.,$(PACKAGES))
	$(BIN)/lint-imports

# Two processes share the cores, so idle threads must sleep instead of spinning.
test: lint
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile

drill: install
	DRILL_KILLS=200 $(BIN)/pytest --capture=no tests/drill tests/pipelines/execution/test_ray.py

$(DETECTRON_ENV)/.dependencies: setup.cfg pyproject.toml
	test -x $(DETECTRON_ENV)/bin/python || micromamba create --quiet --yes --prefix $(abspath $(DETECTRON_ENV)) \
		--channel conda-forge python=3.12 'detectron2=*=cpu*' pip
	$(DETECTRON_ENV)/bin/pip install --quiet $(EDITABLE) . hypothesis pytest scikit-image
	touch $@

test-detectron2: $(DETECTRON_ENV)/.dependencies
	$(DETECTRON_ENV)/bin/pip install --quiet --no-deps $(EDITABLE) .
	$(DETECTRON_ENV)/bin/pytest tests/detectron
