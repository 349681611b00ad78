name: checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash # Naming it sets pipefail.

env:
  PYTHON: python

# With CI set, a test fails if it lacks ../shared, which is not in the repository; so `env -u CI`.
jobs:
  macos:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - id: install
        run: make install
      # These runners have no Neural Engine, and a load that allows one is reported to hang.
      # Their GPU is virtual, so the column for it may show the CPU.
      - name: Compare Core ML with the executor
        timeout-minutes: 30
        run: make --silent check-device ARGS="--units cpu gpu" | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Fast tests
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: env -u CI make test-fast

  lowest-versions:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # torch without CUDA
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: env -u CI make test-lowest
