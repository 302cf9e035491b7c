# Needs Python 3.11 or later, make and a C compiler. Everything else goes into .venv.

PYTHON ?= python3
# ON makes compiler warnings errors.
WERROR ?= OFF
JOBS ?= $(shell nproc)
# How many Python tests run side by side. Much of their time is spent waiting.
TEST_WORKERS ?= 4
# For each libFuzzer target.
FUZZ_SECONDS ?= 120
CLANG ?= $(firstword $(shell command -v clang) $(wildcard /usr/bin/clang-[0-9]*) clang)

VENV := .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST = $(BIN)/python -m pytest -n $(TEST_WORKERS)
export PATH := $(CURDIR)/$(BIN):$(PATH)

# A free-threaded Python has no stable ABI, and names the extension for its own version.
EXTENSION := pyc10d/_native/_core$(shell $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -c \
    'from sysconfig import get_config_var as get; \
     print(get("EXT_SUFFIX") if get("Py_GIL_DISABLED") else ".abi3.so")' 2> /dev/null)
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
.PHONY: help venv build demo test test-python test-c test-all test-rest test-cffi mpirun lint docs
.PHONY: check-sanitizers check-deep check-cross cross-tools clean
.PHONY: check-threads check-fuzz fuzz-tools check-soak check-longevity check-slow
.PHONY: check-ray check-torch check-frameworks with-torch

help:
	@echo "make demo              train a digit classifier on two ranks"
	@echo "make test              run the quick tests of every area (also: test-python, test-c)"
	@echo "make test-all          run those, and test-rest: torch, MPI, root, installs, slow tests"
	@echo "make test-cffi         run the quick tests of collectives and transfers through cffi alone"
	@echo "make build             build the package into $(VENV)"
	@echo "make wheels            build a manylinux wheel and an sdist into dist; needs micromamba"
	@echo "make lint              check style and types"
	@echo "make docs              build the manual and the API reference into build/site"
	@echo "make check-sanitizers  run the C tests under ASan and UBSan"
	@echo "make check-deep        run all of the slow checks:"
	@echo "     check-slow          the Python and C tests that are marked deep"
	@echo "     check-torch         the torch tests on torch 2.14.1, which takes 6 GB in build/"
	@echo "     check-frameworks    the recipes for Lightning, DeepSpeed and the others, against Gloo"
	@echo "     check-ray           spawn on a real Ray cluster, in a network namespace, as root"
	@echo "     check-cross         the C tests for $(CROSS_CPU) under qemu-user"
	@echo "     check-threads       the C tests under ThreadSanitizer"
	@echo "     check-fuzz          the fuzzers, each C target for FUZZ_SECONDS ($(FUZZ_SECONDS))"
	@echo "     check-soak          real jobs with random faults"
	@echo "     check-longevity     millions of calls, watching memory and descriptors"
	@echo "     check-pythons       the quick tests of the wheel on Python $(PYTHONS)"
	@echo "     check-oldest        the same with the oldest dependencies that we declare"
	@echo "     check-free-threaded the same on free-threaded 3.14, from the sdist"
	@echo "     check-workflow      actionlint on the GitHub workflow"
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

# Python last, since its summary says what was left out.
test: test-c test-python

test-all: test test-rest

test-python: build $(VENV)/requirements-test.txt
	$(PYTEST) --tier quick

test-rest: build $(VENV)/requirements-test.txt mpirun
	$(PYTEST) --tier rest

CFFI_TESTS := all_reduce arguments array_kinds arrays background_work broadcast_and_barrier \
              collectives custom_ops error_reports mismatches objects outstanding packing \
              point_to_point matching scans
test-cffi: build $(VENV)/requirements-test.txt
	PYC10D_BINDING=cffi $(PYTEST) --tier quick $(CFFI_TESTS:%=tests/group/test_%.py)

mpirun: venv
	@command -v mpirun > /dev/null || \
	    { echo "There is no mpirun, so MPICH goes into $(VENV)."; $(PIP_INSTALL) mpich; }

# $(call c_tests,DIRECTORY,CMAKE_OPTIONS,CTEST_OPTIONS,BUILD_OPTIONS)
define c_tests
$(BIN)/cmake -S . -B build/$(1) -DPYC10D_WERROR=$(WERROR) $(2)
$(BIN)/cmake --build build/$(1) --parallel $(JOBS) $(4) -- --no-print-directory
$(BIN)/ctest --test-dir build/$(1) --output-on-failure --no-tests=error -j $(JOBS) $(3)
endef

test-c: $(VENV)/requirements-test.txt
	$(call c_tests,c,,--label-exclude deep)

SANITIZERS := address,undefined
check-sanitizers: $(VENV)/requirements-test.txt
	$(call c_tests,sanitizers,-DPYC10D_SANITIZE=$(SANITIZERS))

check-deep: check-slow check-ray check-torch check-frameworks check-cross check-threads check-fuzz check-soak check-longevity
check-deep: check-pythons check-oldest check-free-threaded check-workflow

check-slow: build $(VENV)/requirements-test.txt
	$(PYTEST) -m deep
	$(call c_tests,c,,--label-regex deep)

check-ray: build $(VENV)/requirements-test.txt $(VENV)/requirements-test-ray.txt
	$(PYTEST) -m deep tests/spawn

# Each of these two has an environment of its own, so that $(VENV) keeps its torch.
check-torch:
	$(MAKE) with-torch VENV=build/torch-2.14 TORCH=2.14.1 EXTRA=test TESTS='-m "torch and not deep"'

check-frameworks:
	$(MAKE) with-torch VENV=build/frameworks TORCH=2.13.0 EXTRA=test-more-frameworks \
	    TESTS='-m deep tests/torch_backend'

with-torch: build $(VENV)/requirements-test.txt
	$(PIP_INSTALL) torch==$(TORCH)
	$(MAKE) $(VENV)/requirements-$(EXTRA).txt
	$(PYTEST) $(TESTS)

check-threads: $(VENV)/requirements-test.txt
	$(call c_tests,threads,-DPYC10D_SANITIZE=thread,--label-exclude single_threaded)

FUZZ_OPTIONS = -DCMAKE_C_COMPILER=$(CLANG) -DPYC10D_SANITIZE=fuzzer-no-link,$(SANITIZERS) \
               -DPYC10D_FUZZ_SECONDS=$(FUZZ_SECONDS)
check-fuzz: fuzz-tools build $(VENV)/requirements-test.txt
	$(call c_tests,fuzz,$(FUZZ_OPTIONS),--tests-regex '^fuzz',--target fuzz_targets)
	HYPOTHESIS_PROFILE=deep $(BIN)/python -m pytest tests/store/test_tcp_store.py \
	    -k 'parser_gives_back or survives_any_bytes'

fuzz-tools:
	@echo 'int LLVMFuzzerTestOneInput(void) { return 0; }' | \
	 $(CLANG) -fsanitize=fuzzer,$(SANITIZERS) -x c - -o /dev/null 2> /dev/null || \
	 { echo "error: this needs Clang with libFuzzer; name yours with CLANG=." \
	        "On Debian: apt install clang libclang-rt-dev" >&2; exit 1; }

check-soak: build $(VENV)/requirements-test.txt
	$(BIN)/python tests/soak

# Otherwise glibc's caches for sixteen pool threads fill slowly, by megabytes, and look like a leak.
check-longevity: export GLIBC_TUNABLES = glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1
check-longevity: build
	$(BIN)/python bench/longevity.py
	$(BIN)/pyc10d run -n 2 bench/remote_calls.py --leaks 1000000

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

# From scratch, since Sphinx does not repeat the warnings of a page that has not changed.
docs: build $(VENV)/requirements-docs.txt
	rm -rf build/site
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/site

clean:
	rm -rf build dist $(EXTENSION)

include tools/packages.mk
