package builds

import (
	"context"
	"maps"
	"strings"

	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/source"
	"github.com/moby/buildkit/source/containerimage"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// BuildKit tells a worker neither which builds it loads a step's result for, nor which images the step is based on.
// These keys carry both in cache key options, which BuildKit passes on from the step and its ancestors. See compat's
// TestAssumeACacheKeysOptionsReachTheStepsAboveIt.
type (
	usersKey      struct{}
	has32BitImage struct{}
)

// WithUsers returns a copy of a cache key's options with the job's sessions added, so that [Tracker.Loading] can find
// the builds.
func WithUsers(options solver.CacheOpts, job solver.JobContext) solver.CacheOpts {
	all := solver.CacheOpts{usersKey{}: job.Session()}
	maps.Copy(all, options)
	return all
}

func stepOption[Value any](ctx context.Context, key any) (value Value) {
	if get := solver.CacheOptGetterOf(ctx); get != nil {
		value, _ = get(true, key)[key].(Value)
	}
	return value
}

// Loading returns the builds that a step's result is being loaded for: those that share
// the nearest image or COPY below it.
func (t *Tracker) Loading(ctx context.Context) []*Build {
	return t.Of(session.AllSessionIDs(stepOption[session.Group](ctx, usersKey{})))
}

// Has32BitImage reports whether a step is based on, copies from or mounts an image for a 32-bit platform.
func Has32BitImage(ctx context.Context) bool { return stepOption[bool](ctx, has32BitImage{}) }

func is32BitImage(id source.Identifier) bool {
	var platform *ocispec.Platform
	switch image := id.(type) {
	case *containerimage.ImageIdentifier:
		platform = image.Platform
	case *containerimage.OCIIdentifier:
		platform = image.Platform
	}
	return platform != nil && !strings.Contains(platform.Architecture, "64") && platform.Architecture != "s390x"
}
