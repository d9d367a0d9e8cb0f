# `make` lists the targets. Each one has uv install what it needs into .venv, at the versions in requirements.lock.

# A version or an interpreter's path. uv downloads a version that the machine lacks.
PYTHON ?= $(shell cat .python-version)
LATEST_PYTHON := 3.15
UV := $(or $(shell command -v uv),$(CURDIR)/.uv/bin/uv)
export UV
# Nothing is compiled. progressbar, a pure Python dependency of pypots, is the only one that has no wheel.
INSTALL := "$(UV)" pip install --quiet --only-binary :all: --no-binary conceptscale --no-binary progressbar \
	--constraints requirements.lock
# uv compiles no bytecode, so the first import must be able to write it.
unexport PYTHONDONTWRITEBYTECODE
WORKERS ?= 2
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

# Tests run in WORKERS processes, which would oversubscribe the cores if each used them all.
ONE_THREAD := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
DEV := .venv/dev.installed
FIRST_BENCHMARKS := concept_forecaster speed
BENCHMARKS := $(FIRST_BENCHMARKS) \
	$(filter-out $(FIRST_BENCHMARKS),$(basename $(notdir $(sort $(shell grep -l '^if __name__' benchmarks/*.py)))))

.PHONY: help demo test lint types in-sync test-notebooks test-browser test-install test-latest test-papers test-cluster test-llm
.PHONY: export readme docs figures bench lock

help:
	@awk -F ':.*## ' '/^[a-z%-]+:.*## / { sub("%", "NAME", $$1); printf "make %-15s %s\n", $$1, $$2 }' Makefile

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/python -m pip install --quiet --disable-pip-version-check --only-binary :all: uv

BOOTSTRAP := $(if $(shell command -v uv),,.uv/bin/uv)

.venv/pyvenv.cfg: .python-version | $(BOOTSTRAP)
	"$(UV)" venv --quiet --clear --python '$(PYTHON)' .venv

# The lock is given as constraints, so that each extra, and each build of torch, gets only what it needs.
.venv/notebooks.installed $(DEV): .venv/%.installed: requirements.lock .venv/pyvenv.cfg | $(BOOTSTRAP)
	@echo "Installing into .venv. The first download is about 3 GB on Linux."
	$(INSTALL) --python .venv --editable '.[$*]'
	.venv/bin/python -m compileall -q conceptscale
	.venv/bin/python -c 'import conceptscale.cli, conceptscale.report.reporting, conceptscale.forecasters.decoder'
	@touch $@ .venv/notebooks.installed

.venv-latest/notebooks.installed: requirements.lock | $(BOOTSTRAP)
	"$(UV)" venv --quiet --clear --python $(LATEST_PYTHON) .venv-latest
	$(INSTALL) --python .venv-latest --editable '.[notebooks]'
	@touch $@

demo: .venv/notebooks.installed ## Forecast a simulated series, and write its report into out/
	@mkdir -p out
	.venv/bin/papermill nbs/tutorials/00_demo.ipynb out/demo.ipynb -p out out --no-progress-bar --log-level ERROR
	@echo "The report is at $(CURDIR)/out/demo.html"

test: $(DEV) ## Lint, check types and the export, and run the notebooks and pytest
	@$(MAKE) --no-print-directory -j2 lint in-sync types test-notebooks
	$(ONE_THREAD) .venv/bin/pytest -q -n $(WORKERS) --dist loadfile -rfEs

lint: $(DEV)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .

types: $(DEV)
	.venv/bin/mypy

# Exports into an emptied copy, which also finds a module whose notebook is gone.
in-sync: $(DEV)
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -R pyproject.toml nbs conceptscale "$$copy" && \
	find "$$copy/conceptscale" -name '*.py' ! -name __init__.py -delete && \
	(cd "$$copy" && "$(BIN)/nbdev-export" && "$(BIN)/nbdev-clean") && \
	diff -rq -x __pycache__ conceptscale "$$copy/conceptscale" && diff -rq -x figures nbs "$$copy/nbs" || \
	{ echo "The package or the notebooks are not as 'make export' would leave them."; exit 1; }
	@echo "The package matches the notebooks."

test-notebooks: $(DEV)
	$(ONE_THREAD) .venv/bin/nbdev-test --n-workers $(WORKERS)

test-browser: $(DEV) ## Drive the report and the sliders in Chromium, which must be on PATH
	$(ONE_THREAD) .venv/bin/pytest -q -m browser -rfEs tests/test_browser.py

test-install: $(DEV) ## Install from a wheel and from a git URL, and run the README's example
	$(ONE_THREAD) .venv/bin/pytest -q -m install tests/test_install.py

test-latest: .venv-latest/notebooks.installed ## Run the demo on the latest Python, which the baselines do not support
	@mkdir -p out/latest
	.venv-latest/bin/jupyter-lab --version
	PATH="$(CURDIR)/.venv-latest/bin:$$PATH" .venv-latest/bin/papermill nbs/tutorials/00_demo.ipynb out/latest/demo.ipynb \
		-p out out/latest --no-progress-bar --log-level ERROR
	grep -q '"version": "$(LATEST_PYTHON)' out/latest/demo.ipynb && test -s out/latest/demo.html

test-papers: $(DEV) ## Run the papers' notebooks on generated data: all, or those of ARTIFACTS
	rm -rf out/smoke
	$(ONE_THREAD) .venv/bin/conceptscale reproduce $(ARTIFACTS) --profile smoke

test-cluster: $(DEV) ## Run jobs and forecasts on a Dask cluster on localhost
	$(ONE_THREAD) .venv/bin/pytest -q -m cluster tests/test_cluster.py tests/test_benchmarks.py

test-llm: $(DEV) ## Ask the server at CONCEPTSCALE_LLM_URL, with CONCEPTSCALE_LLM_MODEL
	.venv/bin/pytest -q -m llm -s -rfEs tests/test_llm.py

export: $(DEV) ## Format and clean the notebooks, and write the package from them
	.venv/bin/ruff format --quiet .
	.venv/bin/nbdev-clean
	.venv/bin/nbdev-export

readme: $(DEV) ## Run the index and the reference pages again, and write README.md
	.venv/bin/nbdev-test nbs/index.ipynb --save
	.venv/bin/nbdev-test nbs/reference --save --n-workers 0
	.venv/bin/nbdev-clean --fname nbs/index.ipynb
	.venv/bin/nbdev-clean --fname nbs/reference
	.venv/bin/python -m tools.readme

# nbdev and Quarto write beside the notebooks, so they get a copy. No notebook is run.
docs: $(DEV) ## Build the site into _docs/, and check its links; needs Quarto
	@command -v quarto >/dev/null || { echo "Quarto is needed: https://quarto.org/docs/get-started/"; exit 1; }
	copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -RL pyproject.toml nbs "$$copy" && cp _quarto.yml "$$copy/nbs" && \
	(cd "$$copy" && "$(BIN)/nbdev-docs" --n-workers $(WORKERS)) && rm -rf _docs && mv "$$copy/_docs" _docs
	.venv/bin/python -m tools.finish_site _docs
	.venv/bin/python -m tools.check_site _docs

figures: $(DEV) ## Draw the papers' tables and figures; ARGS go to `conceptscale reproduce`
	.venv/bin/conceptscale reproduce $(ARGS)

bench: $(BENCHMARKS:%=bench-%) ## Measure everything again, for hours; ARGS=--report prints the stored rows

bench-speed bench-speed_networks: export OMP_NUM_THREADS := 1
bench-%: ARGS ?= --fresh
bench-%: $(DEV) ## Run benchmarks/NAME.py again; ARGS= runs only the jobs that have no stored row
	.venv/bin/python -m benchmarks.$* $(ARGS)

lock: | $(BOOTSTRAP) ## Bring requirements.lock up to date with pyproject.toml; ARGS=--upgrade moves the pins
	"$(UV)" pip compile pyproject.toml --extra dev --universal --python-version 3.14 --fork-strategy fewest \
		--no-annotate --custom-compile-command 'make lock' --quiet -o requirements.lock $(ARGS)
