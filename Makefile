PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test figures lock

demo: .venv/installed
	$(BIN)/moecl-nb reproduce --profile demo --out report

# The notebooks run from a scratch copy, on an empty cache, so that nothing stored can hide a fault.
test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && cp notebooks/*.ipynb "$$scratch" && \
	MOECL_CACHE="$$scratch" $(BIN)/pytest -q --nbmake --nbmake-timeout=900 "$$scratch"/*.ipynb

# Needs the datasets: set MOECL_DATA, or let them download.
figures: .venv/installed
	$(BIN)/moecl-nb reproduce --profile laptop --out report
	rm -rf figures/figures figures/tables && mkdir -p figures/figures figures/tables
	cp report/figures/*.png figures/figures && cp report/tables/*.csv figures/tables
	cp report/gallery.md figures/README.md

# Torch chooses its own CUDA packages for each platform, so they stay out of the lock.
lock:
	$(BIN)/pip freeze --exclude-editable | grep -v -E '^(nvidia-|cuda-|triton)' > requirements.lock

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable ".[test]"
	touch $@
