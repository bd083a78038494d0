# Save under .github/workflows. The secret holds the text of a Docker config.json.
on: push
jobs:
  build:
    runs-on: ubuntu-latest
    env:
      IMAGE: registry.example/app
      DOCKER_AUTH_CONFIG: ${{ secrets.DOCKER_AUTH_CONFIG }}
    steps:
      - uses: actions/checkout@v5
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: >
          docker run --rm --device /dev/fuse --security-opt seccomp=unconfined --security-opt apparmor=unconfined
          -e DOCKER_AUTH_CONFIG -e BUILDKITD_FLAGS=--oci-worker-no-process-sandbox -v "$PWD:/src:ro"
          --entrypoint buildctl-daemonless.sh registry.example/lazylayer
          build --frontend dockerfile.v0 --local context=/src --local dockerfile=/src
          --import-cache "type=registry,ref=$IMAGE:cache"
          --export-cache "type=registry,ref=$IMAGE:cache,mode=max,compression=zstd:chunked"
          --output "type=image,name=$IMAGE:$GITHUB_SHA,push=true"
