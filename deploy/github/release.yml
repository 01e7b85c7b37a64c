# Builds the Debian package and the static binary for a tag such as v0.2.0, and attaches them to a
# draft release. Copy this file to .github/workflows/ in the repository of sandgate itself. The
# repository variables DEBFULLNAME and DEBEMAIL name the package's maintainer.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # The package needs the glibc of the system that builds it, or a later one.
    container:
      image: rust:1-bookworm
      # build-pgo runs the benchmark, which creates network and mount namespaces.
      options: --privileged
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Install the tools
        run: |
          apt-get update
          apt-get install -y --no-install-recommends bind9-dnsutils curl dnsmasq-base dpkg-dev iproute2 jq lintian python3
          rustup component add llvm-tools
          git config --global --add safe.directory "$GITHUB_WORKSPACE"

      - name: Check that the tag is the crate's version
        run: |
          version=$(cargo metadata --no-deps --format-version 1 | jq -r '.packages[0].version')
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but Cargo.toml has the version $version."
            exit 1
          fi

      - name: Build
        env:
          DEBFULLNAME: ${{ vars.DEBFULLNAME }}
          DEBEMAIL: ${{ vars.DEBEMAIL }}
        run: |
          binary=$(deploy/packages/build-pgo)
          deploy/packages/build-deb --binary "$binary" --out dist
          deploy/packages/build-static --out dist

      - name: Check that both serve an allowed and a denied request
        run: |
          lintian --allow-root --fail-on error dist/*.deb
          apt-get install -y ./dist/*.deb
          deploy/packages/smoke-test /usr/bin/sandgate
          deploy/packages/smoke-test "$PWD"/dist/sandgate-*-linux

      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist
          if-no-files-found: error

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true

      - name: Create the draft
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum sandgate* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes sandgate* SHA256SUMS
