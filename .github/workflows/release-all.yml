# A tag such as v0.2.0 releases the plugin, and the chart of all five. That chart names each controller's image of the
# same version, so release those first.
name: Release the plugin and the chart of all five
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
env:
  RUSTUP_TOOLCHAIN: 1.95.0
jobs:
  plugin:
    strategy:
      matrix:
        include:
          - {platform: linux-amd64, runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu}
          - {platform: linux-arm64, runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu}
          - {platform: darwin-amd64, runner: macos-15, target: x86_64-apple-darwin}
          - {platform: darwin-arm64, runner: macos-15, target: aarch64-apple-darwin}
    runs-on: ${{ matrix.runner }}
    env:
      TARGET: ${{ matrix.target }}
      PLATFORM: ${{ matrix.platform }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target "$TARGET"
      - if: runner.os == 'Linux'
        run: echo "RUSTFLAGS=-Ctarget-feature=+crt-static" >>"$GITHUB_ENV"
      - run: |
          cargo build --locked --release --target "$TARGET" --package kubectl-kuik
          cp "target/$TARGET/release/kubectl-kuik" .
          tar -czf "kubectl-kuik-$PLATFORM.tar.gz" kubectl-kuik LICENSE
      - uses: actions/upload-artifact@v4
        with:
          name: plugin-${{ matrix.platform }}
          path: kubectl-kuik-*.tar.gz
  publish:
    needs: plugin
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: imjasonh/setup-crane@v0.4
      - uses: azure/setup-helm@v4
        with:
          version: v4.2.0
      - uses: actions/download-artifact@v4
        with:
          pattern: plugin-*
          merge-multiple: true
          path: dist
      - name: Push the chart, and release
        run: |
          version="${GITHUB_REF_NAME#v}"
          registry="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}"
          echo "$GH_TOKEN" | crane auth login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          for chart in charts/kuik/charts/*; do
            crane digest "$registry/${chart##*/}:$version"
          done
          echo "$GH_TOKEN" | helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          docs="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/docs"
          helm push "$(deploy/release/package-chart charts/kuik "$version" "$registry" dist "$docs")" "oci://$registry/charts"
          sed "s|https://kuik.example/docs|$docs|" deploy/alerts.yaml >dist/alerts.yaml
          deploy/release/krew-manifest "$GITHUB_REF_NAME" "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" dist >dist/kuik.yaml
          gh release create "$GITHUB_REF_NAME" dist/* --notes "Chart: oci://$registry/charts/kuik"
