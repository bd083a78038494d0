# Publishes a tag such as v1.2.3. What a release has, and how it is made, is in hack/release.
name: release
on:
  push:
    tags: ["v*.*.*"]
concurrency: release
permissions:
  contents: write
  packages: write
jobs:
  release:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - name: Log in to the registry
        env:
          TOKEN: ${{ github.token }}
        run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
      - name: Build the release and push its images
        run: hack/release --version "$GITHUB_REF_NAME" --push "ghcr.io/$GITHUB_REPOSITORY"
      - name: Publish its files
        env:
          GH_TOKEN: ${{ github.token }}
          IS_PRERELEASE: ${{ contains(github.ref_name, '-') }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes --prerelease="$IS_PRERELEASE"
      - name: Move the major version's tag, by which workflows use the action
        if: ${{ !contains(github.ref_name, '-') }}
        run: git push --force origin "HEAD:refs/tags/${GITHUB_REF_NAME%%.*}"
