# A tag such as image-cache/v0.2.0 releases that one controller: its image and its chart.
name: Release
on:
  push:
    tags: ["*/v*"]
permissions:
  contents: read
env:
  RUSTUP_TOOLCHAIN: 1.95.0
jobs:
  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: cargo xtask images "${GITHUB_REF_NAME%/*}" --tag "${GITHUB_REF_NAME#*/v}"
      - uses: actions/upload-artifact@v4
        with:
          name: layout-${{ matrix.arch }}
          path: target/images
  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      id-token: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: imjasonh/setup-crane@v0.4
      - uses: sigstore/cosign-installer@v3
      - uses: azure/setup-helm@v4
        with:
          version: v4.2.0
      - uses: anchore/sbom-action@v0
        with:
          path: .
          format: spdx-json
          output-file: sbom.spdx.json
          upload-artifact: false
          upload-release-assets: false
      - uses: actions/download-artifact@v4
        with:
          pattern: layout-*
      - name: Push, sign and release
        run: |
          name="kuik-${GITHUB_REF_NAME%/*}"
          repository="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/$name"
          image="$repository:${GITHUB_REF_NAME#*/v}"
          echo "$GH_TOKEN" | crane auth login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          for arch in amd64 arm64; do
            crane push "layout-$arch/$name" "$image-$arch"
          done
          crane index append --manifest "$image-amd64" --manifest "$image-arm64" --tag "$image"
          pinned="$repository@$(crane digest "$image")"
          cosign sign --yes --recursive "$pinned"
          cosign attest --yes --type spdxjson --predicate sbom.spdx.json "$pinned"
          registry="${repository%/*}"
          echo "$GH_TOKEN" | helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin
          chart="$(deploy/release/package-chart "charts/kuik/charts/$name" "${GITHUB_REF_NAME#*/v}" "$registry" dist)"
          helm push "$chart" "oci://$registry/charts"
          gh release create "$GITHUB_REF_NAME" sbom.spdx.json "$chart" --notes "Image: $image ($pinned)"
