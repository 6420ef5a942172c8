PYTHON ?= python3

.PHONY: demo test lint bench clean

demo: .venv-demo/.installed
	.venv-demo/bin/pgcomm run -n 4 examples/train_digits.py

test: lint
	.venv/bin/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: .venv/.installed
	.venv/bin/python benchmarks/collectives.py

clean:
	rm -rf .venv .venv-demo

.venv/.installed: GROUP = test
.venv-demo/.installed: GROUP = demo
%/.installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet "pip>=25.1"
	$*/bin/pip install --quiet --editable . --group $(GROUP)
	touch $@
