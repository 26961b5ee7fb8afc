name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  # The other tests need Linux's signals, devices or limits.
  platforms:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95
      - run: cargo test --locked --package candle-lightning-nn
      - run: cargo run --locked --bin fashion-mnist -- --data.sample --trainer.max_epochs=1
