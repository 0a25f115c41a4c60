# Each target installs what it needs into its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEVICE ?= cpu
BENCHMARKS ?= projection learning cylinders cuda_counts registration registration_hard reconstruction limited_angles \
	topological_prior large_scans calibration corrections spectral transport scatter_scans persistence \
	point_persistence segmentation_loss backprojection trajectories iterative phase random_flaws patient_scans \
	registration_theatre deformation deformable moving interfaces

.PHONY: demo test test-cuda test-peers lint book bench check-package check-lowest

demo: $(VENV)/.run
	$(BIN)/dpt demo -o out

test: $(VENV)/.test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

test-cuda: $(VENV)/.test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --emulate-cuda

test-peers: $(VENV)/.peers
	$(BIN)/pytest tests/geometry/test_peers.py

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

book: $(VENV)/.book
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/sphinx-build -E -W --keep-going -b html book book/_build/html

bench: $(VENV)/.bench
	for name in $(BENCHMARKS); do $(BIN)/python examples/benchmarks/$$name.py --device $(DEVICE) || exit 1; done

check-package: $(VENV)/.package
	$(BIN)/python .ci/check_package.py

check-lowest:
	$(PYTHON) .ci/check_lowest.py $(VENV)/lowest

$(VENV)/.run: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet pip==25.3
	$(BIN)/python -m pip install --quiet --group run --editable .
	touch $@

$(addprefix $(VENV)/.,test peers lint book bench package): $(VENV)/.%: $(VENV)/.run
	$(BIN)/python -m pip install --quiet --group run --group $*
	touch $@
