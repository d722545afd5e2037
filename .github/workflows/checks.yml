name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  UV_TORCH_BACKEND: cpu
  WANDB_ERROR_REPORTING: "false"
  WANDB_MODE: offline

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - run: uv venv --python 3.11 && uv pip install -e '.[dev]'
      - name: Style and spelling
        run: .venv/bin/pre-commit run --all-files --show-diff-on-failure
      - name: Types
        run: .venv/bin/mypy
      - name: Import layers
        run: .venv/bin/lint-imports
      - name: Docs
        run: .venv/bin/mkdocs build

  tests:
    name: tests (${{ matrix.versions }})
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {versions: oldest, python: "3.11", resolution: lowest-direct}
          - {versions: newest, python: "3.13", resolution: highest}
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - run: uv venv --python ${{ matrix.python }}
      # The tools of the tests have no lower bounds, so they are resolved afterwards.
      - name: Choose the versions of the dependencies
        run: uv pip compile pyproject.toml --resolution ${{ matrix.resolution }} -o versions.txt
      - run: uv pip install -e '.[dev]' --constraint versions.txt
      - name: Install Chromium, unless the runner has it
        run: |
          command -v chromium && exit
          sudo apt-get update
          sudo apt-get install -y chromium-browser
      - run: .venv/bin/pytest -n auto --dist loadfile
        env:
          LIGHTNING_XAI_REQUIRE_BROWSER: "1"

  wheel:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - name: Install the wheel, built from the source archive
        run: |
          uv build
          uv venv --python 3.11 "$RUNNER_TEMP/venv"
          uv pip install --python "$RUNNER_TEMP/venv" dist/*.whl
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Run every method on a tiny subset, away from the checkout
        working-directory: ${{ runner.temp }}
        run: sh "$GITHUB_WORKSPACE/.github/smoke.sh"
