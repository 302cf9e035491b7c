# `make check-workflow` checks this file with actionlint. It has not yet run on GitHub.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.11", "3.12", "3.13", "3.14"]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make test WERROR=ON

  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # mypy reads torch's types.
      - run: make venv && .venv/bin/pip install torch==2.13.0
      - run: make lint docs

  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      # Its settings are in pyproject.toml.
      - run: pip install 'cibuildwheel>=3,<4' && cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v5
        with:
          name: wheel-${{ runner.arch }}
          path: dist/*.whl
          if-no-files-found: error
