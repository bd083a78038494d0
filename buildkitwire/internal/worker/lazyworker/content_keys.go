package lazyworker

// The cache key of a step that copies or mounts files includes their digests. BuildKit would compute them by walking
// the stage over FUSE, so this file computes them first and hands them to BuildKit. The digests are always hashed from
// verified contents, and never taken from an index.

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/moby/buildkit/solver"

	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// withFiles calls use for each selector, unless FUSE serves none of a ref's layers.
func (w *Worker) withFiles(ctx context.Context, ref cache.ImmutableRef, group session.Group, selectors []compat.Selector,
	use func(protocol.FilesRequest) error,
) error {
	if ref == nil || len(selectors) == 0 {
		return nil
	}
	mounts, releaseMounts, err := compat.MountsOf(ctx, ref, group)
	if err != nil {
		return err
	}
	defer releaseMounts()
	lowers, release := w.snapshotter.Use(mounts)
	defer release()
	if len(lowers.Chain) == 0 {
		return nil
	}
	dirs := snapshot.LowerDirs(mounts[0])
	slices.Reverse(dirs)
	request := protocol.FilesRequest{Chain: lowers.Chain, Above: dirs[min(len(lowers.Chain), len(dirs)):]}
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
	w.fetchFiles(ctx, ref, group, []compat.Selector{{Path: "/"}})
}

// fetchFiles starts downloading files that are about to be read, and returns their layers. It ignores errors, because
// the reader will get them.
func (w *Worker) fetchFiles(ctx context.Context, ref cache.ImmutableRef, group session.Group, selectors []compat.Selector) (
	chain layer.Chain,
) {
	_ = w.withFiles(ctx, ref, group, selectors, func(request protocol.FilesRequest) error {
		chain = request.Chain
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

// WithListing returns a function that lists the files that a file operation takes from an input, and then calls hash.
func (w *Worker) WithListing(hash solver.ResultBasedCacheFunc, selectors []compat.Selector) solver.ResultBasedCacheFunc {
	return func(ctx context.Context, input solver.Result, group session.Group) (digest.Digest, error) {
		defer w.showWaits(ctx, group)()
		if err := w.listForKey(ctx, compat.RefOfResult(input), group, selectors, true); err != nil {
			return "", err
		}
		return hash(ctx, input, group)
	}
}

// listForKey gives BuildKit the list of selected files, with their digests if withContents is set. It fails only if a
// file's contents are unavailable.
func (w *Worker) listForKey(ctx context.Context, ref cache.ImmutableRef, group session.Group, selectors []compat.Selector,
	withContents bool,
) error {
	endEntry := func() {}
	defer func() { endEntry() }()
	err := w.withFiles(ctx, ref, group, selectors, func(request protocol.FilesRequest) error {
		if err := ref.Finalize(ctx); err != nil { // finalizing changes the ref's metadata
			return err
		}
		request.WithContents = withContents
		done := "lazylayer.listed-v1." + digest.FromString(fmt.Sprintf("%#v %t", request.Selection, withContents)).Encoded()
		if _, missing := ref.GetExternal(done); missing == nil {
			return nil
		}
		endEntry()
		endEntry = compat.BeginEntry(ctx, hashingName(request)).End
		digests, err := w.digestsOf(ctx, request)
		if err == nil {
			err = digests.Store(ref)
		}
		if err == nil {
			err = ref.SetExternal(done, []byte{1})
		}
		return err
	})
	return fallBackToBuildKit(ctx, "hashed", err)
}

func hashingName(request protocol.FilesRequest) string {
	action := "listing"
	if request.WithContents {
		action = "fetching and hashing"
	}
	return fmt.Sprintf("lazylayer: %s %.200q, for the cache key of a step that uses it", action, request.Selection.Path)
}

func (w *Worker) digestsOf(ctx context.Context, request protocol.FilesRequest) (*compat.FileDigests, error) {
	digests, buffer := &compat.FileDigests{}, make([]byte, 64<<10)
	return digests, w.server.ListFiles(ctx, request, func(file protocol.ListedFile, content io.Reader) error {
		var sum digest.Digest
		mode := compat.FileModeOf(file.Mode)
		if file.IsWhole {
			hash, err := compat.NewFileHash(mode, file.UID, file.GID, file.Size, file.Target)
			if err != nil {
				return err
			}
			if n, err := io.CopyBuffer(hash, content, buffer); err != nil || n != file.Size {
				return errors.Join(err, io.ErrUnexpectedEOF)
			}
			sum = digest.NewDigest(digest.SHA256, hash)
		}
		digests.Add(file.Path, mode, file.Target, sum)
		return nil
	})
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
	return w.listForKey(ctx, ref, group, selectors, isOnlyUse)
}

// StepEnded is called with the result of each step that has run.
func (w *Worker) StepEnded(step builds.Step, result cache.ImmutableRef) {
	selectors, _ := w.builds.MountedOf(step.Digest)
	ctx := step.WithProgress(step.Builds[0].Context())
	_ = w.listForKey(ctx, result, step.Sessions, selectors, true) // BuildKit will get the same error
}
