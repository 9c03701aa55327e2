name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
env:
  RUSTUP_TOOLCHAIN: 1.95.0
jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile default
      - uses: Swatinem/rust-cache@v2
      # The guests are Debian, and are started in a user namespace.
      - run: sudo apt-get update && sudo apt-get install --yes debian-archive-keyring
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
  deny:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: EmbarkStudios/cargo-deny-action@v2
        with:
          rust-version: ${{ env.RUSTUP_TOOLCHAIN }}
  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile default
      - uses: Swatinem/rust-cache@v2
      - uses: helm/kind-action@v1
        with:
          install_only: true
      - run: sudo apt-get update && sudo apt-get install --yes debian-archive-keyring
      - run: cargo xtask e2e
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: kind-logs
          path: target/e2e/logs
