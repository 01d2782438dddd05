PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint bench schema

demo: .venv/examples-ready  ## Tune a small network on handwritten digits
	$(BIN)/trialwatch studies/digits.yaml

test: .venv/dev-ready  ## Run the tests
	$(BIN)/python -m compileall -q trialwatch  # or each process may compile it again
	$(BIN)/pytest -q -n 3

quick: .venv/dev-ready  ## Run the tests that start no process
	$(BIN)/pytest -q -n 2 -m "not processes" --ignore tests/integrations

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
