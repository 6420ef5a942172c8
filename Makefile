PYTHON ?= python3

# For the tests of several hosts, the status page, the systemd unit and the NCCL stand-in.
SYSTEM_PACKAGES = iproute2 nftables chromium systemd gcc libc6-dev

.PHONY: demo test lint bench clean system-packages

demo: .venv-demo/.installed
	.venv-demo/bin/pgcomm run -n 4 examples/train_digits.py

test: lint system-packages
	.venv/bin/pytest -n 3 --dist worksteal $(ARGS)

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: .venv/.installed
	.venv/bin/python benchmarks/collectives.py --survey --plot docs/performance.png

# Only root on Debian or Ubuntu gets them installed. Elsewhere the tests that lack one are skipped.
system-packages: .venv/.installed
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && ! dpkg -s $(SYSTEM_PACKAGES) >/dev/null 2>&1; then \
		apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $(SYSTEM_PACKAGES); \
	fi
	@# Unpacked and not installed, because installing it would start a service.
	@if command -v apt-get >/dev/null && ! command -v etcd >/dev/null && [ ! -x .venv/etcd/usr/bin/etcd ]; then \
		[ "$$(id -u)" != 0 ] || apt-get update -qq; \
		cd .venv && apt-get download -qq etcd-server && dpkg -x etcd-server_*.deb etcd && rm etcd-server_*.deb; \
	fi

clean:
	rm -rf .venv .venv-demo

.venv/.installed: GROUP = test
.venv-demo/.installed: GROUP = demo
%/.installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet "pip>=25.1"
	$*/bin/pip install --quiet --editable . --group $(GROUP)
	touch $@
