PYTHON ?= python3
BIN := .venv/bin
# Two processes of one thread each get more from two cores than one of two.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

.PHONY: demo test figures lock

demo: .venv/installed
	$(BIN)/moecl-nb reproduce --profile demo --out report

# The notebooks run from a scratch copy, on an empty cache, so that nothing stored can hide a fault.
test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST)
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && cp notebooks/*.ipynb "$$scratch" && \
	MOECL_CACHE="$$scratch" $(PYTEST) --nbmake --nbmake-timeout=900 "$$scratch"/*.ipynb

# Needs the datasets: set MOECL_DATA, or let them download. The second run rebuilds the pages on the new stored verdicts.
figures: .venv/installed
	$(BIN)/moecl-nb reproduce --profile laptop --out report
	cp report/tables/comparisons.csv moecl_nb/study/shipped
	$(BIN)/moecl-nb reproduce start-here --profile laptop --out report
	git ls-files -z figures/figures figures/tables figures/notebooks | xargs -0 rm -f
	mkdir -p figures/figures figures/tables figures/notebooks
	cp report/figures/*.png figures/figures && cp report/tables/*.csv figures/tables
	cp report/notebooks/*.ipynb figures/notebooks
	cp report/gallery.md figures/README.md

# Torch chooses its own CUDA packages for each platform, so they stay out of the lock.
# The locked soupsieve needs Python 3.11.5, and Debian 12 has 3.11.2.
lock:
	$(BIN)/pip freeze --exclude-editable | grep -v -E '^(nvidia-|cuda-|triton)' \
	| sed 's/^soupsieve==.*/&; python_full_version >= "3.11.5"/' > requirements.lock

# A .venv that make began and did not finish is begun again. Any other is kept, with its own Python.
.venv/installed: pyproject.toml requirements.lock
	@if [ -e .venv/unfinished ] || [ ! -d .venv ]; then \
		$(PYTHON) check_platform.py && rm -rf .venv && mkdir .venv && touch .venv/unfinished && $(PYTHON) -m venv .venv; \
	else \
		$(BIN)/python check_platform.py || { echo "This is the Python in .venv: delete .venv first." >&2; exit 1; }; \
	fi
	$(BIN)/pip install --quiet --constraint requirements.lock --editable ".[test]"
	@rm -f .venv/unfinished && touch $@
