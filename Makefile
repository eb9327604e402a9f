PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
CLEAN = build/clean-venv

# uv compiles no bytecode, so without this every process would parse JAX and transformers anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test wheel lint docs

demo: $(VENV)/demo.installed
	$(VENV)/bin/python -m experiments.demo

test: wheel
	INSTALLED_PYTHON=$(CLEAN)/bin/python $(VENV)/bin/python -m pytest -n 2 --dist worksteal

# Builds the wheel from the sdist, and installs it alone. The documented examples run there.
wheel: $(VENV)/test.installed
	$(VENV)/bin/uv build --quiet --clear --python $(VENV)/bin/python
	$(VENV)/bin/uv venv --quiet --clear --python $(VENV)/bin/python $(CLEAN)
	$(VENV)/bin/uv pip install --quiet --python $(CLEAN)/bin/python dist/*.whl

lint: $(VENV)/test.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/test.installed
	$(VENV)/bin/python docs/reference.py build/docs

$(VENV)/demo.installed: setup.py requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[demo]'
	touch $@

# uv installs torch's gigabytes much more quickly than pip.
$(VENV)/test.installed: setup.py requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet uv
	$(VENV)/bin/uv pip install --quiet --python $(VENV)/bin/python --editable '.[test]'
	touch $@
