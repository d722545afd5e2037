name: Images

on:
  push:
    branches: [main]
  pull_request:
    paths: [docker/**, .dockerignore, pyproject.toml, .github/workflows/images.yml]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [cpu, cuda]
    steps:
      - uses: actions/checkout@v5
      - run: docker build -f docker/Dockerfile --target ${{ matrix.target }} -t lightning_xai .
      - name: It is not root
        run: test "$(docker run --rm lightning_xai id -u)" != 0
      - name: A sweep runs offline as the host's user, and leaves its report in the volume
        run: |
          mkdir runs
          docker run --rm --init --network none --user "$(id -u):$(id -g)" \
            -v "$PWD/runs:/work/runs" lightning_xai lightning_xai sweep smoke.yaml
          test -s runs/sweep-smoke/report.html
