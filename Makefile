PYTHON ?= python3
DIST ?= dist
# Such as 3.12 or 3.14t.
ABI := $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_config_var("LDVERSION"))')
WHEEL_VENV ?= .venv-wheel-$(ABI)
GLIBC_MINOR = 28

CORE_SOURCES := $(shell find client/pgcomm/_native -name '*.[ch]')
C_SOURCES = $(shell find benchmarks client tests -name '*.[ch]')

# For the tests of several hosts, the status page, the systemd unit, the NCCL stand-in and the core on Arm.
SYSTEM_PACKAGES = iproute2 nftables chromium systemd gcc libc6-dev qemu-user
ifeq ($(shell uname -m),x86_64)
SYSTEM_PACKAGES += gcc-aarch64-linux-gnu libc6-dev-arm64-cross
endif

.PHONY: demo docs test test-python test-torch lint bench wheel clean system-packages

demo: .venv-demo/.installed
	.venv-demo/bin/pgcomm run -n 4 examples/train_digits.py

test: lint docs system-packages .venv/openmpi
	OPEN_MPI_MPIRUN=$(CURDIR)/.venv/openmpi/bin/mpirun .venv/bin/pytest -n 3 --dist worksteal $(ARGS)

# The client's tests on another Python, as in `make test-python PYTHON=python3.14t`. It leaves out those that
# need torch, MPI or the packaging tools, which not every Python has.
test-python: TESTS = tests/client
test-python: .venv-$(ABI)/.installed
	.venv-$(ABI)/bin/pytest -n 3 --dist worksteal $(TESTS) -p tests.support.without_torch \
		$(foreach name,bench packaging real_launchers two_launches,--ignore tests/client/cli/test_$(name).py) $(ARGS)

# The torch tests and torch's own suite on other releases of torch, each of which takes about 6 GB.
# They are CUDA builds, so they run on the stand-ins too, whose packages conflict with torch's and are kept apart.
TORCH ?= 2.11.0 2.14.1
test-torch: $(TORCH:%=.venv-torch-%/.installed)
	set -e; for venv in $(^D); do \
		$$venv/bin/pytest -n 3 --dist worksteal tests/torch_interop $(ARGS); \
		$$venv/bin/python scripts/torch_suite.py; \
		[ -d $$venv/standin ] || $$venv/bin/pip install --quiet --no-warn-conflicts --target $$venv/standin --group standin; \
		PYTHONPATH=$$venv/standin $$venv/bin/pytest tests/gpu/test_torch.py; \
	done

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache --no-logo
	.venv/bin/clang-format --dry-run --Werror $(C_SOURCES)

docs: .venv/.installed
	.venv/bin/mkdocs build --quiet

bench: .venv/.installed .venv/openmpi
	.venv/bin/python benchmarks/collectives.py --survey --gloo --seconds 1.5 --plot docs/performance.png

# By way of the sdist, so that nothing of an earlier build gets in.
wheel: ZIG = $(abspath $(WHEEL_VENV))/bin/python -m ziglang cc -target $(shell uname -m)-linux-gnu.2.$(GLIBC_MINOR)
wheel: $(WHEEL_VENV)/bin/auditwheel
	set -e; built=$$(mktemp -d); trap 'rm -r $$built' EXIT; PATH=$(abspath $(WHEEL_VENV))/bin:$$PATH; \
	CC="$(ZIG)" CFLAGS="-DNDEBUG -fwrapv" LDSHARED="$(ZIG) -shared -s" \
		python -m build --quiet --no-isolation --outdir $$built; \
	auditwheel repair --plat manylinux_2_$(GLIBC_MINOR)_$$(uname -m) --only-plat --wheel-dir $(DIST) $$built/*.whl; \
	mv $$built/*.tar.gz $(DIST)

# Only root on Debian or Ubuntu gets them installed. Elsewhere the tests that lack one are skipped.
system-packages: .venv/.installed
	@if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && ! dpkg -s $(SYSTEM_PACKAGES) >/dev/null 2>&1; then \
		apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $(SYSTEM_PACKAGES); \
	fi
	@# Unpacked and not installed, because installing them would start services.
	@if command -v apt-get >/dev/null && ! command -v etcd >/dev/null && [ ! -x .venv/etcd/usr/bin/etcd ]; then \
		[ "$$(id -u)" != 0 ] || apt-get update -qq; \
		cd .venv && apt-get download -qq etcd-server && dpkg -x etcd-server_*.deb etcd && rm etcd-server_*.deb; \
	fi
	@if command -v apt-get >/dev/null && ! command -v nginx >/dev/null && [ ! -x .venv/nginx/usr/sbin/nginx ]; then \
		[ "$$(id -u)" != 0 ] || apt-get update -qq; \
		cd .venv && apt-get download -qq nginx && dpkg -x nginx_*.deb nginx && rm nginx_*.deb; \
	fi

clean:
	rm -rf .venv .venv-* build client/pgcomm/_native/*.so

# The warning is setuptools' general advice on editable installs.
define install
$(PYTHON) -m venv $1
$1/bin/pip install --quiet "pip>=25.1"
PYTHONWARNINGS="ignore:Editable installation" $1/bin/pip install --quiet $2
endef

GROUP = client-test
.venv/.installed: GROUP = test
.venv-demo/.installed: GROUP = demo
.venv-torch-%/.installed: GROUP = torch-test torch==$(@D:.venv-torch-%=%)
# Installing builds the core in place. If only the core has changed, only that is built again.
%/.installed: pyproject.toml setup.py $(CORE_SOURCES) $(sort $(dir $(CORE_SOURCES)))
	$(if $(filter pyproject.toml setup.py,$?),\
		$(call install,$*,--editable . --group $(GROUP)),\
		$*/bin/python setup.py --quiet build_ext --inplace --force)
	touch $@

.venv/openmpi: pyproject.toml | .venv/.installed
	rm -rf $@
	.venv/bin/pip install --quiet --ignore-installed --no-warn-script-location --prefix $@ --group openmpi

# It needs no compiler on the system, since pgcomm itself is not installed here.
.venv-wheel-$(ABI)/bin/auditwheel: pyproject.toml
	$(call install,.venv-wheel-$(ABI),--group wheel)
	touch $@
