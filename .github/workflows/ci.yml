name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Allow the network namespace that the agents run in
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  build:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: cargo build --locked --release
      - run: pipx run maturin build --release --out dist
      - name: Try both
        run: |
          pip install dist/*.whl
          tokenmill complete HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" --temperature 0 --max-tokens 4 | grep Paris
          target/release/tokenmill doctor
          tar -czf "dist/tokenmill-$(uname -m)-linux.tar.gz" LICENSE -C target/release tokenmill
      - uses: actions/upload-artifact@v4
        with:
          name: tokenmill-${{ runner.arch }}
          path: dist
