name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.12"] # those of the images
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: requirements*.txt
      - name: Keep the engines and the test models
        uses: actions/cache@v4
        with:
          path: ~/.cache/stoker
          key: stoker-${{ hashFiles('engine/models/**/*.py', 'tests/support/models.py') }}
      - run: .ci/run
      - run: make test-slow test-offload
      - run: make test-peft
        if: matrix.python == '3.12'
