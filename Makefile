PYTHON ?= python3
BIN := .venv/bin
DEV_CACHE := $(or $(GLMLAUNCH_DEV_CACHE),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/glmlaunch-dev)
IK := $(DEV_CACHE)/ik-2026-04
LLAMA := $(DEV_CACHE)/llama-f5e6915c2

.PHONY: demo test test-slow lint llama ik test-install test-systemd bench docs

demo: .venv/.demo
	$(BIN)/glmlaunch demo

test: .venv/.test
	$(BIN)/pytest -n auto --maxprocesses 4 -m "not slow"

test-slow: .venv/.dev llama ik
	$(BIN)/pytest -n auto --maxprocesses 4 -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The newer llama.cpp. Without it, the tests that need it are skipped.
llama: $(LLAMA)/bin/llama-server

$(LLAMA)/bin/llama-server:
	scripts/build-llama.sh cpu "$(LLAMA)"

# ik_llama.cpp. Without it, the tests that need it are skipped.
ik: $(IK)/bin/llama-server

$(IK)/bin/llama-server:
	scripts/build-ik.sh "$(IK)"

test-install: .venv/.dev
	scripts/test-install.sh

test-systemd: .venv/.dev llama
	$(BIN)/python scripts/test_systemd.py

bench: .venv/.dev llama
	status=0; for name in launch probe search status audit report variants placement workers watch faults; do $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

docs: .venv/.dev
	$(BIN)/python scripts/cli_reference.py > docs/reference/cli.md
	$(BIN)/python scripts/unit_templates.py

.venv/.demo .venv/.test .venv/.dev: .venv/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
