PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo quick test test-all compiled lint bench schema

demo: .venv/examples-ready  ## Tune a small network on handwritten digits
	$(BIN)/trialwatch studies/digits.yaml

quick: compiled  ## Run the tests that are quick, and start no process
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not (processes or lengthy or slow)" --ignore tests/integrations

test: compiled  ## Run the tests, but for the slow ones: clusters, chaos, the browser
	$(BIN)/pytest -q -n 3 -m "not slow"

test-all: test  ## Run those too
	$(BIN)/pytest -q -n 3 -m slow

compiled: .venv/dev-ready  # or each process that a test starts may compile the package again
	$(BIN)/python -m compileall -q trialwatch

lint: .venv/dev-ready  ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench-ready  ## Measure the overhead beside the peers (needs PostgreSQL)
	$(BIN)/python -m benchmarks.overhead

schema: .venv/dev-ready  ## Write the study file's JSON Schema from the settings
	$(BIN)/python -c 'from trialwatch._config.settings import *; print(json_schema(), end="")' \
		> trialwatch/study.schema.json

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%-ready: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q torch==2.13.0 -e '.[$*]'
	touch $@
