package hooks

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"google.golang.org/grpc/status"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/layer"
)

// withLayerFailure adds to err which layer made the call fail, and whether a retry can succeed. build is nil outside a
// Solve.
func (h *Hooks) withLayerFailure(ctx context.Context, err error, since time.Time, build *builds.Build) error {
	if err == nil {
		return nil
	}
	if layer.ErrorIn(err) == nil {
		err = h.withReadFailure(err, since, build)
	}
	failure := layer.ErrorIn(err)
	if failure != nil && failure.Fault == layer.Unavailable && h.Builds.MayWorkNextTime(ctx, failure.Blob) {
		return layer.WithRetryText(err)
	}
	return err
}

// withReadFailure adds the cause of a failed read to err. When BuildKit itself reads a layer, as in COPY or an export,
// it gets only an errno.
func (h *Hooks) withReadFailure(err error, since time.Time, build *builds.Build) error {
	isErrno := errors.Is(err, syscall.EIO) || errors.Is(err, syscall.ENOTCONN) || errors.Is(err, syscall.ECONNABORTED)
	// An error that a frontend or the client has handed back has lost its errno.
	_, wasHandedBack := status.FromError(err)
	if h.Lazy == nil || !isErrno && (!wasHandedBack || build == nil) {
		return err
	}
	cause := h.Lazy.ReadFailureSince(since)
	if cause == nil || !isErrno && !concerns(cause, build) {
		return err
	}
	return layer.Classify("", fmt.Errorf("%w: %w", err, cause))
}

func concerns(failure *layer.Error, build *builds.Build) bool {
	_, isUsed := build.Find(failure.Blob)
	return isUsed || failure.Fault == layer.ServerEnded && len(build.Layers()) > 0
}
