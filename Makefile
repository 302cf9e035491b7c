# Needs Python 3.11 or later, make and a C compiler. Everything else goes into .venv.

PYTHON ?= python3
# ON makes compiler warnings errors.
WERROR ?= OFF
JOBS ?= $(shell nproc)

VENV := .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
export PATH := $(CURDIR)/$(BIN):$(PATH)

EXTENSION := pyc10d/_native/_core.abi3.so
EXTENSION_SOURCES := $(shell find csrc -type f) $(wildcard pyc10d/_native/*.[ch])
C_FILES = $(shell find csrc pyc10d tests examples bench -name '*.[ch]')

ifeq ($(shell uname -m),aarch64)
CROSS_CPU := x86_64
CROSS_PACKAGES := gcc-x86-64-linux-gnu libc6-dev-amd64-cross qemu-user
else
CROSS_CPU := aarch64
CROSS_PACKAGES := gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
endif

.DELETE_ON_ERROR:
# Two pips must not work on one environment at once. The compilers run in parallel regardless.
.NOTPARALLEL:
.PHONY: help venv build demo test test-python test-c mpirun lint
.PHONY: check-sanitizers check-deep check-cross cross-tools clean

help:
	@echo "make demo              train a digit classifier on two ranks"
	@echo "make test              run the Python and C tests (also: test-python, test-c)"
	@echo "make build             build the package into $(VENV)"
	@echo "make lint              check style and types"
	@echo "make check-sanitizers  run the C tests under ASan and UBSan"
	@echo "make check-deep        run the C tests for $(CROSS_CPU) under qemu-user"
	@echo "make clean             remove what was built, but not $(VENV)"

venv: $(VENV)/pyvenv.cfg

$(VENV)/pyvenv.cfg:
	@sh tools/check-prerequisites "$(PYTHON)" "$(CC)"
	"$(PYTHON)" -m venv $(VENV)

$(VENV)/requirements-%.txt: pyproject.toml $(VENV)/pyvenv.cfg
	@$(BIN)/python tools/requirements.py $* > $@
	$(PIP_INSTALL) -r $@

build: $(EXTENSION)

# CFLAGS would replace Python's own flags, where CPPFLAGS adds to them.
$(EXTENSION): $(EXTENSION_SOURCES) setup.py pyproject.toml $(VENV)/pyvenv.cfg
	@sh tools/check-prerequisites $(BIN)/python "$(CC)"
	@echo "Compiling the C core, which takes about a minute."
	CPPFLAGS="$(CPPFLAGS) $(if $(filter ON,$(WERROR)),-Werror)" $(PIP_INSTALL) --editable .
	@touch -c $@

demo: build $(VENV)/requirements-examples.txt
	$(BIN)/pyc10d run -n 2 examples/train_digits.py

test: test-python test-c

test-python: build $(VENV)/requirements-test.txt mpirun
	$(BIN)/python -m pytest

mpirun: venv
	@command -v mpirun > /dev/null || \
	    { echo "There is no mpirun, so MPICH goes into $(VENV)."; $(PIP_INSTALL) mpich; }

# $(call c_tests,DIRECTORY,CMAKE_OPTIONS)
define c_tests
$(BIN)/cmake -S . -B build/$(1) -DPYC10D_WERROR=$(WERROR) $(2)
$(BIN)/cmake --build build/$(1) --parallel $(JOBS) -- --no-print-directory
$(BIN)/ctest --test-dir build/$(1) --output-on-failure --no-tests=error
endef

test-c: $(VENV)/requirements-test.txt
	$(call c_tests,c)

SANITIZERS := address,undefined
check-sanitizers: $(VENV)/requirements-test.txt
	$(call c_tests,sanitizers,-DPYC10D_SANITIZE=$(SANITIZERS))

check-deep: check-cross

check-cross: cross-tools $(VENV)/requirements-test.txt
	$(call c_tests,$(CROSS_CPU),--toolchain cmake/$(CROSS_CPU)-linux-gnu.cmake)

cross-tools:
	@{ echo '#include <stdio.h>' | $(CROSS_CPU)-linux-gnu-gcc -E - && \
	   command -v qemu-$(CROSS_CPU); } > /dev/null 2>&1 || \
	 { echo "error: this needs a compiler, a C library and an emulator for $(CROSS_CPU)." \
	        "On Debian: apt install $(CROSS_PACKAGES)" >&2; exit 1; }

# mypy reads the types of the packages that the examples and benchmarks import.
lint: $(VENV)/requirements-lint.txt $(VENV)/requirements-test.txt
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@echo "clang-format --dry-run -Werror ($(words $(C_FILES)) files)"
	@$(BIN)/clang-format --dry-run -Werror $(C_FILES)

clean:
	rm -rf build dist $(EXTENSION)
