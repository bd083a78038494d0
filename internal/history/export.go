// Package history exports a builder's build records as the bundle that `buildx
// history export` writes, in a few round trips however large they are.
//
// Every blob is received and verified, into nameless temporary files, before
// the first byte of a bundle is written.
package history

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/containerd/v2/core/images/archive"
	"github.com/google/renameio/v2"
	"github.com/klauspost/compress/gzip"
	"google.golang.org/grpc"
)

// Options says what to export. The zero Options means the newest finished build.
type Options struct {
	// Refs are IDs, BUILDER/NODE/ID as buildx reports them, or ^N for the Nth before the newest.
	Refs []string
	// All takes every finished build, and not Refs.
	All bool
	// Timeout is how long the builder may be silent. Zero is no limit.
	Timeout time.Duration
	// OnProgress, unless it is nil, is told of further bytes to expect, and of those that arrive. Calls may overlap.
	OnProgress func(expected, arrived int64)
}

// Result says what a bundle leaves out.
type Result struct {
	// Running has the IDs of builds that would have been chosen, had they finished.
	Running []string
}

// Export writes a bundle to out.
func Export(ctx context.Context, builder grpc.ClientConnInterface, out io.Writer, options Options) (Result, error) {
	return export(ctx, builder, out, os.TempDir(), options)
}

// ExportFile writes a bundle to a file, which appears whole or not at all.
func ExportFile(ctx context.Context, builder grpc.ClientConnInterface, path string, options Options) (Result, error) {
	// A rename would put a plain file in the place of a device, a pipe or a link.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		out, err := os.OpenFile(path, os.O_WRONLY, 0)
		if err != nil {
			return Result{}, fmt.Errorf("cannot write %s: %w", path, errors.Unwrap(err))
		}
		result, err := Export(ctx, builder, out, options)
		return result, errors.Join(err, out.Close())
	}
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	dir := filepath.Dir(path)
	out, err := renameio.NewPendingFile(path, renameio.WithTempDir(dir), renameio.WithPermissions(0o666), renameio.WithExistingPermissions())
	if err != nil {
		return Result{}, fmt.Errorf("cannot write %s: %w", path, errors.Unwrap(err))
	}
	defer out.Cleanup()                                    //nolint:errcheck // it matters only after another error
	result, err := export(ctx, builder, out, dir, options) // $TMPDIR may be memory
	if err != nil {
		return Result{}, err
	}
	return result, out.CloseAtomicallyReplace()
}

func export(ctx context.Context, builder grpc.ClientConnInterface, out io.Writer, tempDir string, options Options) (Result, error) {
	blobs := newSpool(tempDir)
	defer blobs.close()
	found, err := receive(ctx, builder, blobs, options)
	if err != nil {
		return Result{}, err
	}
	root, err := describe(blobs, found.records, found.platform)
	if err != nil {
		return Result{}, err
	}
	compressed := gzip.NewWriter(out)
	if err = archive.Export(ctx, blobs, compressed, archive.WithManifest(root), archive.WithSkipDockerManifest()); err == nil {
		err = compressed.Close()
	}
	if err != nil {
		return Result{}, fmt.Errorf("writing the bundle: %w", err)
	}
	return Result{Running: found.running}, nil
}
