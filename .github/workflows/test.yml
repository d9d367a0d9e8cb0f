name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      # make installs uv, which gets the Python of .python-version and, for `make test-latest`, 3.15.
      - run: bash .ci/run

  papers:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - run: make test-papers

  # The wheel, with the checkout's copy of the package removed. The Makefile is not used: it needs a Unix shell.
  installed:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    env:
      UV_PYTHON: "3.15" # overrides .python-version, which is lower for the sake of neuralforecast
    defaults:
      run:
        shell: bash
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v7
      - if: runner.os == 'macOS'
        run: brew install libomp # LightGBM's and XGBoost's wheels need it
      - name: Build and install the wheel
        run: |
          pipx install uv
          uv venv
          uv build --wheel
          uv pip install --constraints requirements.lock dist/*.whl hypothesis lightgbm psutil pytest xgboost
          rm -r conceptscale
      - run: uv run --no-project conceptscale --help
      - run: >-
          uv run --no-project pytest -q -rfEs
          tests/test_imports.py tests/test_end_to_end.py tests/test_saving.py tests/test_boosters.py
