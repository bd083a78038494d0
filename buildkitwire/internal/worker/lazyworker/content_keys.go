package lazyworker

// The cache key of a step that copies or mounts files includes their digests. BuildKit would compute them by walking
// the stage on one core, often over FUSE, so the FUSE server computes them first. The digests are
// always hashed from verified contents, and never taken from an index.

import (
	"context"
	"fmt"
	"slices"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// withFiles calls use for each selector. ref must be a stage, and not a context.
func (w *Worker) withFiles(ctx context.Context, ref cache.ImmutableRef, group session.Group, selectors []compat.Selector,
	use func(protocol.FilesRequest) error,
) error {
	if ref == nil || len(selectors) == 0 {
		return nil
	} else if err := ref.Finalize(ctx); err != nil { // it is then mounted without an upper directory
		return err
	}
	mounts, releaseMounts, err := compat.MountsOf(ctx, ref, group)
	if err != nil {
		return err
	}
	defer releaseMounts()
	lowers, release := w.snapshotter.Use(mounts)
	defer release()
	request := protocol.FilesRequest{Chain: lowers.Chain}
	for _, dir := range snapshot.DirsOf(mounts[0])[len(lowers.Chain):] {
		request.Chain = append(request.Chain, layer.InDirectory(dir))
	}
	for _, selector := range selectors {
		request.Selection = protocol.Selection(selector)
		if err := use(request); err != nil {
			return err
		}
	}
	return nil
}

// FetchAllFiles starts downloading all of a ref's files.
func (w *Worker) FetchAllFiles(ctx context.Context, ref cache.ImmutableRef, group session.Group) {
	if ref == nil {
		return
	}
	chain := ref.LayerChain()
	defer compat.Release(ctx, chain)
	if slices.ContainsFunc(chain, func(r cache.ImmutableRef) bool { return compat.BlobOf(r) != "" }) { // a context has no blob
		w.fetchFiles(ctx, ref, group, []compat.Selector{{Path: "/"}})
	}
}

// fetchFiles starts downloading files that are about to be read, and returns their layers. It ignores errors, because
// the reader will get them.
func (w *Worker) fetchFiles(ctx context.Context, ref cache.ImmutableRef, group session.Group, selectors []compat.Selector) (
	chain layer.Chain,
) {
	_ = w.withFiles(ctx, ref, group, selectors, func(request protocol.FilesRequest) error {
		if chain = request.Chain; !slices.ContainsFunc(chain, layer.Layer.IsLazy) {
			return nil
		}
		return w.server.FetchFiles(ctx, request)
	})
	return chain
}

// fallBackToBuildKit drops err so that BuildKit can do the work itself. It returns an error only if a layer is
// unavailable, because BuildKit would wait just as long and then fail too.
func fallBackToBuildKit(ctx context.Context, what string, err error) error {
	if failure := layer.ErrorIn(err); failure != nil && failure.Fault == layer.Unavailable {
		return readFailed(failure)
	} else if err != nil && ctx.Err() == nil {
		bklog.G(ctx).Infof("a stage's files are %s one by one: %v", what, err)
	}
	return nil
}

// WithListing returns a function that lists and hashes the files that a file operation takes from an input, and then calls
// stock's. It saves only the result, so that its cost does not depend on the input's other files.
func (w *Worker) WithListing(stock solver.ResultBasedCacheFunc, v solver.Vertex, position int) solver.ResultBasedCacheFunc {
	return func(ctx context.Context, input solver.Result, group session.Group) (digest.Digest, error) {
		defer w.showWaits(ctx, group)()
		ref, name := compat.RefOfResult(input), "lazylayer.content-key-v1."+compat.SelectionKey(v, position).Encoded()
		if ref == nil {
			return stock(ctx, input, group)
		} else if known, missing := ref.GetExternal(name); missing == nil {
			return digest.Digest(known), nil
		}
		digests, err := w.digestsOf(ctx, ref, group, compat.InputsOf(v)[position].Selected, true)
		if err != nil {
			if err := fallBackToBuildKit(ctx, "hashed", err); err != nil {
				return "", err
			}
			return stock(ctx, input, group)
		}
		key, err := digests.Use(input, func(listed solver.Result) (digest.Digest, error) { return stock(ctx, listed, group) })
		if err != nil {
			return "", err
		}
		return key, ref.SetExternal(name, []byte(key))
	}
}

// listForRun gives BuildKit the list of the files that a RUN mounts, with their digests if withDigests is set. It fails
// only if a file's contents are unavailable.
func (w *Worker) listForRun(ctx context.Context, ref cache.ImmutableRef, group session.Group, selectors []compat.Selector,
	withDigests bool,
) error {
	if ref == nil {
		return nil
	}
	nameOf := func(s compat.Selector) string {
		return "lazylayer.listed-v1." + digest.FromString(fmt.Sprintf("%#v %t", protocol.Selection(s), withDigests)).Encoded()
	}
	selectors = slices.DeleteFunc(selectors, func(s compat.Selector) bool {
		_, missing := ref.GetExternal(nameOf(s))
		return missing == nil
	})
	if len(selectors) == 0 {
		return nil
	}
	digests, err := w.digestsOf(ctx, ref, group, selectors, withDigests)
	if err == nil {
		err = digests.Store(ref)
	}
	for i := 0; i < len(selectors) && err == nil; i++ {
		err = ref.SetExternal(nameOf(selectors[i]), []byte{1})
	}
	return fallBackToBuildKit(ctx, "hashed", err)
}

func (w *Worker) digestsOf(ctx context.Context, ref cache.ImmutableRef, group session.Group, selectors []compat.Selector,
	withDigests bool,
) (*compat.FileDigests, error) {
	digests := &compat.FileDigests{}
	return digests, w.withFiles(ctx, ref, group, selectors, func(request protocol.FilesRequest) error {
		request.WithDigests = withDigests
		if slices.ContainsFunc(request.Chain, isOnFUSE) {
			defer compat.BeginEntry(ctx, hashingName(request)).End()
		}
		return w.server.ListFiles(ctx, request, func(file protocol.ListedFile) {
			var sum digest.Digest
			if file.Digest != nil {
				sum = digest.NewDigestFromBytes(digest.SHA256, file.Digest)
			}
			if !file.IsSkipped {
				digests.Add(file.Path, compat.FileModeOf(file.Mode), file.Target, sum)
			}
		})
	})
}

func isOnFUSE(l layer.Layer) bool { return l.Kind != layer.KindDirectory }

func hashingName(request protocol.FilesRequest) string {
	action := "listing"
	if request.WithDigests {
		action = "fetching and hashing"
	}
	return fmt.Sprintf("lazylayer: %s %.200q, for the cache key of a step that uses it", action, request.Selection.Path)
}

// A RUN's op cannot be wrapped, so the files that a RUN mounts are listed as soon as their stage is ready.

// Loaded is called for each image, and for each result that a step takes from a cache. It fails if a RUN mounts the ref
// and the files cannot be read.
func (w *Worker) Loaded(ctx context.Context, ref cache.ImmutableRef, group session.Group) error {
	// Hash contents only for a stage with a single user. Otherwise the stage may have been loaded for another step, and
	// the RUN may be a cache hit.
	selectors, isOnlyUse := w.builds.MountedOf(compat.StepOf(ctx))
	if len(selectors) == 0 {
		return nil
	}
	defer w.showWaits(ctx, group)()
	return w.listForRun(ctx, ref, group, selectors, isOnlyUse)
}

// StepEnded is called with the result of each step that has run.
func (w *Worker) StepEnded(step builds.Step, result cache.ImmutableRef) {
	selectors, _ := w.builds.MountedOf(step.Digest)
	ctx := step.WithProgress(step.Builds[0].Context())
	_ = w.listForRun(ctx, result, step.Sessions, selectors, true) // BuildKit will get the same error
}
