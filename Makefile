# Targets set up .venv first. PYTHON=... uses that interpreter instead and installs nothing.
ifdef PYTHON
SETUP :=
else
PYTHON := .venv/bin/python
SETUP := .venv/installed
GPU_SETUP := .venv/installed-gpu
endif
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
unexport PYTHONDONTWRITEBYTECODE  # or each process of the tests would compile the package again

.PHONY: demo test lint install-check gpu-check benchmark

demo: $(SETUP)
	$(PYTHON) examples/demo.py

test: lint
	$(PYTHON) -m pytest -n auto --dist worksteal $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

install-check:
	env -u PYTHONPATH python3 .ci/check_install.py $(ARGS)

gpu-check: $(SETUP) $(GPU_SETUP)
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

benchmark: $(SETUP)
	$(PYTHON) -m benchmarks.importing
	$(PYTHON) -m benchmarks.compilation
	$(PYTHON) -m benchmarks.fusion
	$(PYTHON) -m benchmarks.emulator

.venv/installed: pyproject.toml
	python3 -m venv .venv
	$(PYTHON) -m pip install --quiet torch==2.13.0  # on its own, since its CUDA build pins another Triton
	$(PYTHON) -m pip install --quiet --editable ".[cuda13,calibration,dev]"
	touch $@

.venv/installed-gpu: .venv/installed
	$(PYTHON) -m pip install --quiet "cuda-toolkit[cublas,curand,cusolver,sanitizer]==13.0.*"
	touch $@
