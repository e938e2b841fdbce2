PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: run test test-slow lint browser bench bench-gpu

# Pass flags with ARGS, as in: make run ARGS="--no-chat --seed 1"
run: $(VENV)/installed
	$(BIN)/tercet run $(ARGS)

test: $(VENV)/installed-dev browser
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(VENV)/installed-dev
	$(BIN)/python -m pytest -m slow $(ARGS)

# Installs Chromium where that needs no password. Without it the browser tests are skipped, and say so.
browser:
	@if ! command -v chromium >/dev/null && command -v apt-get >/dev/null && [ "$$(id -u)" = 0 ]; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium; \
	fi

bench: $(VENV)/installed-bench
	$(BIN)/python benchmarks/stages.py --old-trl $(VENV)/trl-1.12 $(ARGS)

bench-gpu: $(VENV)/installed-bench
	$(BIN)/python benchmarks/gpu.py --old-trl $(VENV)/trl-1.12 $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -c constraints.txt -e .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@

# 1.12.0 is the last TRL with PPO. It lies beside the current one, and only PPO's benchmark imports it.
$(VENV)/installed-bench: $(VENV)/installed-dev
	$(BIN)/python -m pip install --upgrade --no-deps --target $(VENV)/trl-1.12 trl==1.12.0
	touch $@
