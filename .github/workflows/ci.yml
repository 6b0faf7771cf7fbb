name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  everything:
    name: Lints, types and all tests
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install an OpenCL driver
        run: sudo apt-get update && sudo apt-get install --yes pocl-opencl-icd
      - run: .ci/run
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  core:
    name: ${{ matrix.system }}, ${{ matrix.versions }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
        versions: [oldest, newest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.versions == 'oldest' && '3.11' || '3.x' }}
      - name: Install the oldest requirements
        if: matrix.versions == 'oldest'
        run: python scripts/requirements.py --oldest > oldest.txt && python -m pip install --requirement oldest.txt
      - run: python -m pip install . einops hypothesis pytest pytest-xdist
      - run: scripts/test-core --numprocesses auto

  versions:
    name: ${{ matrix.environment }}
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        environment: [python-3.12, python-3.13, python-3.14, torch-oldest, torch-newest]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/test-versions ${{ matrix.environment }} --numprocesses auto
