# Save under .github/workflows. Only the lazylayer step differs from Docker's own example.
on: push
jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: lazylayer/lazylayer@v1
        with: {cache-mounts: true}
      - uses: docker/login-action@v4
        with:
          registry: registry.example
          username: ${{ vars.REGISTRY_USER }}
          password: ${{ secrets.REGISTRY_PASSWORD }}
      - uses: docker/build-push-action@v7
        with:
          push: true
          tags: registry.example/app:${{ github.sha }}
          cache-from: type=gha
          cache-to: type=gha,mode=max
