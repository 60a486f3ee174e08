name: Benchmark gate

on: pull_request

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # the merge commit, and the base that is its first parent
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install ".[jax]"
      - run: benchbed gate --base HEAD^1 --backend numpy,jax --batch-size 512 --threads 1
