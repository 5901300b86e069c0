# Each target sets up what it needs in .venv. Choose the interpreter with `make PYTHON=python3.13`.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/has-core
	$(BIN)/dopamine-memento experiment --base_dir=runs/demo --gin_files=demo.gin

# Where Python may not write bytecode, each process of the tests would otherwise compile the package.
test: .venv/has-test
	$(BIN)/python -m compileall -q dopamine_memento tests/*.py
	$(BIN)/python -m pytest -q -n 2 --dist=loadgroup

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-core: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-%: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
