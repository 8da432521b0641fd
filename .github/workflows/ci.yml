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

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # The tests start a Slurm of their own as root, and need Debian's Chromium; Ubuntu's is a snap.
    container:
      image: python:3.12-bookworm
      options: --init --shm-size 2g
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run
