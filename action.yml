name: lazylayer
description: Sets up buildx with a builder that mounts cached layers, in place of downloading and extracting them
branding: {icon: zap, color: green}

inputs:
  cache-mounts:
    description: Store the directories of RUN --mount=type=cache with the cache. Whoever can read the cache can read them.
    default: "false"
  cache-mounts-exclude:
    description: The IDs or targets of cache mounts that are never stored, one pattern to a line
  job-summary:
    description: Add what each build has fetched to the job's summary
    default: "true"

  # The others are those of docker/setup-buildx-action.
  driver:
    description: docker-container or kubernetes
    default: docker-container
  driver-opts:
    description: The driver's options, one to a line. An image among them must be a copy of our rootful one.
  buildkitd-flags:
    description: The daemon's flags
  buildkitd-config:
    description: The path of the daemon's buildkitd.toml
  buildkitd-config-inline:
    description: The text of the daemon's buildkitd.toml
  name:
    description: The builder's name. One that exists is used as it is.
  endpoint:
    description: The Docker socket or context to run the builder on
  platforms:
    description: The platforms that the builder is for
  use:
    description: Make it the builder of later steps
    default: "true"
  keep-state:
    description: Keep the builder's state for the next job on this runner. It needs a name.
    default: "false"
  cleanup:
    description: Remove the builder when the job ends
    default: "true"
  version:
    description: Has no effect, since the runner's buildx is used
  cache-binary:
    description: Has no effect, since the runner's buildx is used
  append:
    description: Is refused, since the builder has one node

outputs:
  name:
    description: The builder's name
  driver:
    description: Its driver
  platforms:
    description: Its platforms, with commas between them
  nodes:
    description: Its node, as a JSON array

runs:
  using: node24
  main: deploy/action/main.mjs
  post: deploy/action/post.mjs
