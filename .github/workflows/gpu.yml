name: GPU

# Not on pull requests: they would run a stranger's code on the self-hosted machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: gpu

jobs:
  test-gpu:
    # Needs Rust, a C toolchain, an NVIDIA driver and compute-sanitizer.
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: cargo xtask test-gpu
      - run: cargo xtask test-gpu --sanitize
