# The wheel, and the tests of it on each Python. The Makefile includes this.
# Compilers and interpreters come from conda-forge, and go into build/conda.

MICROMAMBA ?= micromamba
PYTHONS ?= 3.11 3.12 3.13 3.14
# Files or folders, for check-pythons, check-oldest and check-free-threaded.
TESTS ?= tests

CPU := $(shell uname -m)
CONDA := $(CURDIR)/build/conda
CONDA_PLATFORM := linux-$(if $(filter x86_64,$(CPU)),64,$(CPU))
TOOLCHAIN := $(CONDA)/toolchain
WHEEL_CC ?= $(TOOLCHAIN)/bin/$(CPU)-conda-linux-gnu-gcc
WHEEL_SOURCES := $(EXTENSION_SOURCES) $(shell find pyc10d -name '*.py' -o -name '*.pyi') \
                 pyc10d_torch_hook.py setup.py pyproject.toml MANIFEST.in README.md
WHEEL := dist/pyc10d-*-abi3-*manylinux_2_28_$(CPU)*.whl
SDIST := dist/pyc10d-*.tar.gz

.PHONY: wheels check-wheel check-pythons check-oldest check-free-threaded check-workflow

# For each folder of build/conda, what it has. Any other is named for its version of Python.
PACKAGES.toolchain := python=3.11 pip gcc_impl_$(CONDA_PLATFORM)=14 sysroot_$(CONDA_PLATFORM)=2.28
PACKAGES.oldest := python=3.11 pip
PACKAGES.free-threaded := python-freethreading=3.14 pip
PACKAGES.actionlint := actionlint

.PRECIOUS: $(CONDA)/%/created $(CONDA)/%/requirements.txt
$(CONDA)/%/created:
	@command -v $(MICROMAMBA) > /dev/null || \
	 { echo "error: this needs micromamba, to get compilers and Pythons from conda-forge." \
	        "Install it, or name yours with MICROMAMBA=." >&2; exit 1; }
	rm -rf $(@D)
	$(MICROMAMBA) create --yes --quiet --prefix $(@D) --override-channels --channel conda-forge \
	    $(or $(PACKAGES.$*),python=$* pip)
	@touch $@

# $(call conda_install,FOLDER)
conda_install = $(CONDA)/$(1)/bin/python -m pip install --quiet --disable-pip-version-check \
                --root-user-action ignore --prefer-binary --no-compile

$(TOOLCHAIN)/requirements.txt: pyproject.toml $(TOOLCHAIN)/created
	@$(@D)/bin/python tools/requirements.py wheels > $@
	$(call conda_install,toolchain) -r $@

$(CONDA)/%/requirements.txt: pyproject.toml $(CONDA)/%/created
	@$(@D)/bin/python tools/requirements.py test $(if $(filter oldest,$*),--oldest) > $@
	$(call conda_install,$*) -r $@

wheels: dist/.built
	@ls $(WHEEL) $(SDIST)

# The wheel is made from the sdist, so nothing that an earlier build has left can get into it.
# CFLAGS and LDSHARED replace those of conda's Python, which name its own folders. Its compiler
# adds one all the same, as a place to look for libraries, and patchelf takes that out.
dist/.built: $(WHEEL_SOURCES) $(TOOLCHAIN)/requirements.txt
	rm -rf build/wheel dist/pyc10d-*
	CC="$(WHEEL_CC)" LDSHARED="$(WHEEL_CC) -shared" CFLAGS="-DNDEBUG -fwrapv" LDFLAGS= \
	    CPPFLAGS="$(if $(filter ON,$(WERROR)),-Werror)" \
	    $(TOOLCHAIN)/bin/python -m build --quiet --outdir build/wheel
	$(TOOLCHAIN)/bin/wheel unpack --dest build/wheel/unpacked build/wheel/*.whl
	$(TOOLCHAIN)/bin/patchelf --remove-rpath build/wheel/unpacked/*/pyc10d/_native/*.so
	$(TOOLCHAIN)/bin/wheel pack --dest-dir build/wheel build/wheel/unpacked/*
	PATH="$(TOOLCHAIN)/bin:$$PATH" auditwheel repair --plat manylinux_2_28_$(CPU) --only-plat \
	    --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist
	@touch $@

check-wheel: wheels $(VENV)/requirements-test.txt build
	$(BIN)/python -m pytest -m deep tests/project/test_wheel.py

# $(call installed_tests,FOLDER,PACKAGE)
# They start in that folder, since in the checkout `python -m` would find the checkout's package.
define installed_tests
$(call conda_install,$(1)) --force-reinstall --no-deps $(2)
cd $(CONDA)/$(1) && PATH="$(CONDA)/$(1)/bin:$$PATH" \
    bin/python -m pytest -n $(TEST_WORKERS) --tier quick $(abspath $(TESTS))
endef

check-pythons: $(PYTHONS:%=check-python-%)

check-python-%: wheels $(CONDA)/%/requirements.txt
	$(call installed_tests,$*,$(WHEEL))

check-oldest: wheels $(CONDA)/oldest/requirements.txt
	$(call installed_tests,oldest,$(WHEEL))

# This Python has no stable ABI, so pip compiles the sdist. The variable turns on the GIL without a
# warning from each process; tests/project/test_free_threading.py tries the other settings.
check-free-threaded: export PYTHON_GIL = 1
check-free-threaded: wheels $(CONDA)/free-threaded/requirements.txt
	$(call installed_tests,free-threaded,$(SDIST))

check-workflow: $(CONDA)/actionlint/created
	$(CONDA)/actionlint/bin/actionlint .github/workflows/*.yml
