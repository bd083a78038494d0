# BuildKit's own image, with lazylayerd as its daemon:
#
#   CGO_ENABLED=0 go build ./cmd/lazylayerd && docker build -t lazylayer .
#
# The tag is the BuildKit release in go.mod. Without -rootless, it is the rootful image.
ARG BASE=moby/buildkit:v0.35.1-rootless

# COPY cannot make a link. This stage runs natively, whatever the image is for.
FROM --platform=$BUILDPLATFORM $BASE AS binary
USER root
COPY --chmod=755 lazylayerd /out/
RUN ln -s lazylayerd /out/buildkitd

FROM $BASE
COPY --from=binary /out/ /usr/bin/
