# Every target installs what it needs inside this directory: uv, and then the locked dependencies
# on the Python of .python-version. uv downloads that Python if the machine does not have it.
PYTHON ?= python3
UV ?= .uv/bin/uv

# uv installs no bytecode, so without a cache every subprocess would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE VIRTUAL_ENV

RUN = $(UV) run --locked
RUN_INTEGRATIONS = UV_PROJECT_ENVIRONMENT=.venv-integrations $(RUN) --group integrations
RUN_RECTOOLS = UV_PROJECT_ENVIRONMENT=.venv-rectools $(RUN) --no-default-groups --group rectools

.PHONY: demo test test-all test-wheel lint docs dist package results cases clean

demo: $(UV)
	$(RUN) --no-default-groups --extra demo rerank demo

test: $(UV)
	$(RUN) pytest -n auto --dist worksteal -m "not slow"

# The slow core tests, then every adapter, RecBole and Spark. It needs Chromium and Java 17 or later.
test-all: $(UV)
	$(RUN) pytest -n auto --dist worksteal -m slow
	OMP_NUM_THREADS=1 $(RUN_INTEGRATIONS) pytest -n auto --dist loadfile -k "not rectools" \
		tests/spark tests/recbole tests/adapters/libraries
	$(RUN_RECTOOLS) pytest -k rectools tests/adapters/libraries

# The core tests on Python 3.15, in a copy of the checkout whose package is the installed wheel.
# Its kernels are compiled anew, so this run also checks every array index in them.
test-wheel: dist
	rm -rf build/wheel && mkdir -p build/wheel
	UV_PROJECT_ENVIRONMENT=build/wheel/.venv $(UV) sync --locked --python 3.15 \
		--no-default-groups --group test --no-install-project
	$(UV) pip install --python build/wheel/.venv --no-deps dist/*.whl
	cp -R *.md pyproject.toml benchmarks docs examples tests build/wheel
	ln -s .venv/lib/python3.15/site-packages/rerank build/wheel/rerank
	cd build/wheel && NUMBA_BOUNDSCHECK=1 .venv/bin/pytest -n auto --dist worksteal

lint: $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

# The manual and the API reference. The first page is build/docs/docs/index.html.
docs: $(UV)
	$(RUN) --group docs sphinx-build -W --keep-going -q -c docs . build/docs

dist: $(UV)
	$(UV) build --quiet --clear

package: dist
	$(UV) run --no-project .ci/try_installs.py $(UV) dist

# DATA is the directory of the public data sets that docs/results.md lists.
results: $(UV)
	$(RUN) benchmarks/results.py $(DATA)

cases: $(UV)
	$(RUN) benchmarks/cases.py $(DATA) cases

clean:
	rm -rf .uv .venv .venv-integrations .venv-rectools build dist

.uv/bin/uv:
	sh .ci/install_uv.sh "$(PYTHON)" "$(CURDIR)/.uv"
