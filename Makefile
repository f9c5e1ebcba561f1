PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= What is gravity?
export PROMPT
# Docker images often set this. Each process that a test starts would then compile all its imports.
unexport PYTHONDONTWRITEBYTECODE

NATIVE := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
MODULES := $(shell find src -type d -not -name __pycache__)

.PHONY: run check test lint clean

run: $(VENV)/.installed
	@$(BIN)/firstword run "$(MODEL)" "$$PROMPT"

check: SELECTION := -m "not slow"
check test: lint
	$(BIN)/python tests/fetch_models.py
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(SELECTION)

lint: $(VENV)/.test-tools $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

clean:
	rm -rf build "$(VENV)"

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"firstword needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv "$(VENV)"

$(VENV)/.installed: $(NATIVE) $(MODULES) | $(BIN)/pip
	@echo "Building firstword; the first time takes a minute or two." >&2
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.test-tools: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[test]'
	@touch $@ $(VENV)/.installed
