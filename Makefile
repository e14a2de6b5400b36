# Each target installs what it needs into a virtual environment, the first time it runs.
#
#   make test        run the tests; SLOW=1 adds the conformance suite on every structure
#   make notebooks   run the notebooks and render them into build/notebooks/
#   make docs        build the site, with the notebooks, into build/site/
#   make lint        check style, types and import layers
#   make bench       run the benchmarks, in an environment of their own
#
# PYTHON creates the environment, VENV is where it lives, and JAX_VERSION pins jax. ARGS goes
# to pytest or to the benchmarks. For example:
#
#   make test PYTHON=python3.11 VENV=.venv-oldest JAX_VERSION=0.10.2 ARGS="-k kronecker"

PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
JAX_VERSION ?=
ARGS ?=
SLOW ?=

BIN := $(VENV)/bin
# One stamp for each installed extra, in a folder named after the pin.
STAMPS := stamps/jax-$(or $(JAX_VERSION),any)
EXECUTED := $(patsubst notebooks/%.py,build/notebooks/%.ipynb,$(wildcard notebooks/*.py))
SOURCES := $(shell find src -name '*.py')

.PHONY: test notebooks docs lint bench
.DELETE_ON_ERROR:
.NOTPARALLEL:

test: $(VENV)/$(STAMPS)/test
	$(BIN)/python -m pytest -n auto $(if $(SLOW),,-m "not slow") $(ARGS)

# Coalescing the streams leaves only the last state of each progress bar.
notebooks: $(EXECUTED)
	$(BIN)/python -m nbconvert --to html --CoalesceStreamsPreprocessor.enabled=True $^

docs: $(VENV)/$(STAMPS)/docs $(EXECUTED)
	$(BIN)/python -m mkdocs build --strict

# A notebook runs again only when it, the library or the environment has changed.
# JUPYTER_PATH puts the environment's own kernel ahead of any other that is named python3.
# Importing NumPyro makes tqdm warn that there are no widgets, which would print on the page.
$(EXECUTED): build/notebooks/%.ipynb: notebooks/%.py $(SOURCES) $(VENV)/$(STAMPS)/notebooks
	@mkdir -p $(@D)
	JUPYTER_PATH="$(abspath $(VENV))/share/jupyter" PYTHONWARNINGS="ignore:IProgress not found" \
		$(BIN)/python -m jupytext --to ipynb --set-kernel python3 --execute --output $@ $<

lint: $(VENV)/$(STAMPS)/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python src
	$(BIN)/lint-imports

bench: $(BENCH_VENV)/$(STAMPS)/bench
	$(BENCH_VENV)/bin/python -m benchmarks $(ARGS)

# $(call install,environment) installs the extra that the stamp is named after. A new pin
# changes jax for every extra, so it drops the stamps of the old one.
define install
	@test -x $(1)/bin/pip || $(PYTHON) -m venv $(1)
	@test -d $(@D) || rm -rf $(1)/stamps
	$(1)/bin/python -m pip install --quiet --disable-pip-version-check \
		-e ".[$(@F)]" $(if $(JAX_VERSION),jax==$(JAX_VERSION) jaxlib==$(JAX_VERSION))
	@mkdir -p $(@D) && touch $@
endef

$(addprefix $(VENV)/$(STAMPS)/,test notebooks docs lint): pyproject.toml
	$(call install,$(VENV))

$(BENCH_VENV)/$(STAMPS)/bench: pyproject.toml
	$(call install,$(BENCH_VENV))
