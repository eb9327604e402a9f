PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint

demo: $(VENV)/demo.installed
	$(VENV)/bin/python -m experiments.demo

test: $(VENV)/test.installed
	$(VENV)/bin/python -m pytest -n 2 --dist loadfile

lint: $(VENV)/test.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/%.installed: setup.py requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[$*]'
	touch $@
