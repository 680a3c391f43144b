name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    # Each processor builds its own files, so that it can also run them.
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Allow unprivileged user namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: scripts/release
      - name: Get a Python on musl
        env:
          PYTHON: cpython-3.12-linux-${{ matrix.arch }}-musl
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq musl
          pipx run uv python install --no-bin --install-dir "$RUNNER_TEMP/python" "$PYTHON"
          echo "MUSL_PYTHON=$(find "$RUNNER_TEMP/python" -path '*/bin/python3.12' -print -quit)" >>"$GITHUB_ENV"
      - run: tests/packaging target/dist/*
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: target/dist
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Draft a release of these files
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum -- sandboxer* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --notes "See CHANGELOG.md." -- *
