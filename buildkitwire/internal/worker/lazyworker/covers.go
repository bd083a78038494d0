package lazyworker

// This file shows BuildKit a stage in which stubs are mounted over some directories, so that it does not walk them.

import (
	"context"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/identity"
	"github.com/moby/buildkit/session"
	bksnapshot "github.com/moby/buildkit/snapshot"
	"github.com/moby/buildkit/solver"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

const (
	// markersDir holds the stubs of copies in progress.
	markersDir = "copy-markers"
	// maxSkippedDirs limits the mounts for a wildcard.
	maxSkippedDirs = 4096
)

// runCovered runs a file operation after cover has changed a mount of one input. stubs is a new, empty directory.
func (w *Worker) runCovered(ctx context.Context, op FileOp, position int, cover func(root, stubs string) error) (
	results []solver.Result, _ error,
) {
	stubs := filepath.Join(w.root, markersDir, ".lazylayer-"+identity.NewID())
	if err := os.MkdirAll(stubs, 0o700); err != nil {
		return nil, err
	}
	defer os.RemoveAll(stubs)
	source := compat.RefOfResult(op.Inputs[position])
	// Unmounting the root also unmounts everything below it.
	err := compat.WithMount(ctx, source, op.Step.Sessions, func(root string) (err error) {
		// The root can be a bind mount of a layer. If the two shared propagation, other steps would see the stubs.
		if err := unix.Mount("", root, "", unix.MS_PRIVATE|unix.MS_REC, ""); err != nil {
			return os.NewSyscallError("making a mount private", err)
		} else if err := cover(root, stubs); err != nil {
			return err
		}
		inputs := slices.Clone(op.Inputs)
		inputs[position] = compat.WithRef(inputs[position], mountedRef{source, root})
		results, err = op.Run(inputs)
		compat.ReleaseFailedStep(err)
		return err
	})
	return results, err
}

// mountedRef is a ref whose files are mounted already.
type mountedRef struct {
	cache.ImmutableRef
	root string
}

func (r mountedRef) Mount(ctx context.Context, readonly bool, group session.Group) (bksnapshot.Mountable, error) {
	stock, err := r.ImmutableRef.Mount(ctx, readonly, group)
	if err != nil {
		return nil, err
	}
	return compat.WithMountHook(stock, func([]mount.Mount) ([]mount.Mount, func(), error) {
		return []mount.Mount{{Type: "bind", Source: r.root, Options: []string{"ro", "rbind"}}}, nil, nil
	}), nil
}

// copyMatches hides the directories that can hold no match of a wildcard, all of which BuildKit would search.
func (w *Worker) copyMatches(ctx context.Context, op FileOp) ([]solver.Result, error) {
	inputs := compat.InputsOf(op.Vertex)
	position := slices.IndexFunc(inputs, func(input compat.Input) bool {
		return input.IsStage && !input.IsWritten &&
			slices.ContainsFunc(input.Selected, func(s compat.Selector) bool { return s.HasWildcard })
	})
	if position < 0 {
		return nil, nil
	}
	var skipped []string
	isNeeded := map[string]bool{"/": true}
	note := func(file protocol.ListedFile) {
		if file.IsSkipped {
			skipped = append(skipped, file.Path)
			return
		}
		for name := file.Path; !isNeeded[name]; name = path.Dir(name) {
			isNeeded[name] = true
		}
	}
	list := func(request protocol.FilesRequest) error { return w.server.ListFiles(ctx, request, note) }
	err := w.withFiles(ctx, compat.RefOfResult(op.Inputs[position]), op.Step.Sessions, inputs[position].Selected, list)
	slices.Sort(skipped)
	skipped = slices.DeleteFunc(slices.Compact(skipped), func(dir string) bool { return isNeeded[dir] })
	if err != nil || len(skipped) == 0 {
		return nil, err
	}
	return w.runCovered(ctx, op, position, func(root, empty string) error {
		for _, dir := range skipped[:min(len(skipped), maxSkippedDirs)] {
			if err := unix.Mount(empty, root+dir, "", unix.MS_BIND, ""); err != nil {
				return os.NewSyscallError("hiding a directory", err)
			}
		}
		return nil
	})
}
