PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
READY := $(VENV)/.ready
COMPILED := $(VENV)/.compiled
PROJECTS := core/pyproject.toml $(wildcard plugins/*/pyproject.toml)
PACKAGES := $(PROJECTS:/pyproject.toml=)
DEMO := examples/demo
SHOP := examples/shop

.PHONY: setup demo test bench docs lint format dist

setup: $(COMPILED)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# torch goes first, so that a build of it which is already there, or at hand, is the one that stays.
# pip would compile on one core, the libraries' own tests too. Like pip, this passes over files that fail.
$(READY): $(PROJECTS) requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/pip install --quiet --no-compile --requirement requirements-dev.txt $(PACKAGES:%=--editable ./%)
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' $(VENV)/lib $(PACKAGES) || true
	$(BIN)/rec doctor --fix
	touch $@

# The tests and linters do without this, since tests compile kernels of their own, with bounds checks.
$(COMPILED): $(READY)
	$(BIN)/rec doctor --compile
	touch $@

demo: setup
	rm -rf $(DEMO)/runs $(SHOP)/runs
	$(BIN)/python $(DEMO)/generate.py $(DEMO)/data
	$(BIN)/rec run $(DEMO)/job.yaml
	$(BIN)/rec predict $(DEMO)/runs/demo/export --input $(DEMO)/data/new.csv \
		--output $(DEMO)/runs/scores.csv --keep user_id,item_id
	head -n 6 $(DEMO)/runs/scores.csv
	$(BIN)/python $(SHOP)/generate.py $(SHOP)/data
	$(BIN)/rec run $(SHOP)/job.yaml
	$(BIN)/rec recommend $(SHOP)/runs/shop/export --input $(SHOP)/data/users.csv \
		--output $(SHOP)/runs/top.csv -k 5
	head -n 6 $(SHOP)/runs/top.csv

# The test processes already fill the cores, and one more keeps them busy while a test waits for a server.
# xdist would leave the files of a few long tests for the end.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $$(($$(nproc) + 1)) --maxprocesses 8 --dist loadfile \
		--no-loadscope-reorder -m "not long" $(ARGS)

# benchmarks/quality.py needs data that may not be redistributed: see docs/models.md.
bench: setup
	$(BIN)/pytest -m long
	$(BIN)/python benchmarks/speed $(ARGS)
	$(BIN)/python benchmarks/features.py
	$(BIN)/python benchmarks/intervals.py
	$(BIN)/python benchmarks/compare.py
	$(BIN)/python benchmarks/kills.py
	$(BIN)/python benchmarks/increments.py
	$(BIN)/python benchmarks/search.py
	$(BIN)/python benchmarks/samplers.py
	$(BIN)/python benchmarks/recommender.py
	$(BIN)/python benchmarks/kafka_reader.py
	$(BIN)/python benchmarks/odps_reader.py

docs: $(READY)
	$(BIN)/python scripts/reference.py
	$(BIN)/mkdocs build --strict

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/mkdocs build --strict

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

dist: $(READY)
	rm -rf dist
	set -e; for package in $(PACKAGES); do $(BIN)/python -m build --no-isolation --outdir dist $$package; done
