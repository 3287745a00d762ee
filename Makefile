PYTHON ?= python3
VENV ?= .venv
# Where programs from conda-forge go. PostgreSQL does not run as root, so others must reach it.
TOOLS ?= .tools
CONDA := $(firstword $(shell command -v micromamba) $(shell command -v conda))
BIN := $(VENV)/bin
# Most of what is installed is never imported, and compiling it would take half of the time.
PIP := $(BIN)/python -m pip install --no-compile --quiet --disable-pip-version-check -c constraints.txt
PYTEST := $(BIN)/pytest
export PATH := $(abspath $(BIN)):$(abspath $(TOOLS))/s3/bin:$(abspath $(TOOLS))/service/bin:$(PATH)
# Tests and benchmarks start many processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-flows test-service test-interop soak bench lint format schema s3-server

demo: $(VENV)/base
	$(BIN)/python -m tokenmill.deployments.demo tokenmill-store/demo
	$(BIN)/tokenmill build tokenmill-store/demo/recipes/demo.yaml --store tokenmill-store
	@echo
	@echo "To look at it, run: $(BIN)/tokenmill explore tokenmill-store"

test: $(VENV)/dev s3-server
	$(PYTEST) -n 2 --dist loadfile

test-flows: $(VENV)/dev s3-server
	$(PYTEST) -m "flows and not (service or interop or soak)"

test-service: $(VENV)/service s3-server $(TOOLS)/service
	$(PYTEST) -m service

# PyTorch's threads stall each other on a busy machine.
test-interop: $(VENV)/interop s3-server
	OMP_NUM_THREADS=1 $(PYTEST) -m interop

# With CORPUS=folder/of/parquet, it also checks that corpus against tokenizers.
soak: $(VENV)/interop s3-server
	$(PYTEST) -m soak -s --timeout 0

# make bench CORPUS=folder/of/parquet [BENCH="train build ..."]
bench: $(VENV)/bench s3-server
	PYTHONPATH=tests $(BIN)/python benchmarks/run.py $(CORPUS) $(BENCH)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

schema: $(VENV)/base
	$(BIN)/python -c "import json, tokenmill; print(json.dumps(tokenmill.Recipe.model_json_schema(), indent=2))" \
		> src/tokenmill/schema.json

$(VENV)/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -e .
	touch $@

$(VENV)/dev: $(VENV)/base
	$(PIP) -e '.[dev]'
	touch $@

$(VENV)/service: $(VENV)/dev
	$(PIP) playwright
	touch $@

# Of megatron-core, datatrove and TRL, only readers, filters and chat templates are used, so their
# dependencies are left out.
$(VENV)/interop: $(VENV)/dev
	$(PIP) torch==2.13.0 transformers accelerate datasets ipykernel nbclient \
		loguru humanize multiprocess orjson fasteners pyahocorasick spacy
	$(PIP) --no-deps megatron-core datatrove trl
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --upgrade \
		--target $(VENV)/tokenizers-1 tokenizers==1.0.0
	touch $@

$(VENV)/bench: $(VENV)/interop
	$(PIP) daft rustbpe faust-cchardet python-magic
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --upgrade \
		--target $(VENV)/gigabpe gigabpe==0.1.0
	touch $@

ifeq ($(CONDA),)
s3-server:
	@echo "Neither micromamba nor conda is here: S3 tests use weed if it is on PATH, else moto."
else
s3-server: $(TOOLS)/s3
endif

$(TOOLS)/s3:
	$(CONDA) create --yes --quiet --prefix $(abspath $@) --override-channels -c conda-forge seaweedfs=4.18

$(TOOLS)/service:
	@test -n "$(CONDA)" || { echo "make test-service needs micromamba or conda."; exit 1; }
	$(CONDA) create --yes --quiet --prefix $(abspath $@) --override-channels -c conda-forge postgresql docker-compose
