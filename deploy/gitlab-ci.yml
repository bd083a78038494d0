# Unless the runner is privileged, its config.toml needs, under [runners.docker]:
#   devices = ["/dev/fuse"]
#   security_opt = ["seccomp:unconfined", "apparmor:unconfined"]
build:
  image: {name: "ghcr.io/lazylayer/lazylayer:v1-rootless", entrypoint: [""]}
  variables:
    BUILDKITD_FLAGS: --oci-worker-no-process-sandbox
  script:
    - login=$(printf %s "$CI_REGISTRY_USER:$CI_REGISTRY_PASSWORD" | base64 -w0)
    - export DOCKER_AUTH_CONFIG='{"auths":{"'$CI_REGISTRY'":{"auth":"'$login'"}}}'
    - buildctl-daemonless.sh build --frontend dockerfile.v0 --local context=. --local dockerfile=.
      --import-cache "type=registry,ref=$CI_REGISTRY_IMAGE:cache"
      --export-cache "type=registry,ref=$CI_REGISTRY_IMAGE:cache,mode=max,compression=zstd:chunked"
      --output "type=image,name=$CI_REGISTRY_IMAGE:$CI_COMMIT_SHA,push=true"
