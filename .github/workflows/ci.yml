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
    timeout-minutes: 60
    container:
      # .ci/run installs Debian packages as root, and the cluster tests create namespaces.
      image: python:3.15-bookworm
      options: --privileged --init
    env:
      FASTPYR_DATA: "" # the photos are not in the repository; skip the tests that need them
      PIP_NO_CACHE_DIR: "1" # a second copy of PyTorch would fill the disk
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      - name: Let root use the runner's checkout
        run: git config --global --add safe.directory '*'
      - run: bash .ci/run
      - uses: actions/upload-artifact@v7
        with:
          name: manual
          path: build/site
