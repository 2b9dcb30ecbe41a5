PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint docs demo neural

.venv/runtime-installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/development-installed: .venv/runtime-installed
	$(BIN)/pip install --quiet -e ".[s3,video,heic,tiff,jobqueue,kubernetes]" --group dev
	touch $@

# PyTorch is several GB, so `make test` skips the tests that need it until this has run.
neural: .venv/development-installed
	$(BIN)/pip install --quiet -e ".[neural]"

# Three processes keep two cores busy while cluster tests wait. PyTorch's idle threads would spin.
test: .venv/development-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 3

lint: .venv/development-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform linux
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	PYTHONPATH=src $(BIN)/lint-imports

docs: .venv/development-installed
	$(BIN)/sphinx-build -q --fail-on-warning --keep-going --fresh-env docs build/site

demo: .venv/runtime-installed
	$(BIN)/fastpyr demo
