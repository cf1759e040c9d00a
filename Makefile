PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -c constraints.txt
# A folder under tests/peers with a setup.sh gets an environment of its own in .peers.
PEER_ENVS := $(patsubst tests/peers/%/setup.sh,.peers/%/.ready,$(wildcard tests/peers/*/setup.sh))

.PHONY: run test test-long test-peers lint

run: .venv/.installed
	$(BIN)/antiphon serve $(ARGS)

# Whole files go to each worker, and in order, so that neighbours share servers and models.
test: .venv/.dev
	$(BIN)/pytest --ignore=tests/peers -m "not long" -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-long: .venv/.dev
	$(BIN)/pytest --ignore=tests/peers -m long $(ARGS)

test-peers: .venv/.dev $(PEER_ENVS)
	$(BIN)/pytest tests/peers $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt uv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -e .
	touch $@

.venv/.dev: .venv/.installed
	$(INSTALL) -e '.[dev]'
	touch $@

.SECONDEXPANSION:
.peers/%/.ready: tests/peers/%/setup.sh $$(wildcard tests/peers/$$*/*.txt) pyproject.toml | $(BIN)/uv
	PATH="$(CURDIR)/$(BIN):$$PATH" bash $< $(CURDIR)/.peers/$*
	touch $@
