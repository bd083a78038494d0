// Package history exports a builder's build records as the bundle that `buildx history export` writes. It needs
// only a few round trips, however large the records are.
//
// Every blob is received into an unnamed temporary file and verified before the first byte of a bundle is written.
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
	// All selects every finished build, and Refs is then ignored.
	All bool
	// Timeout is how long the builder may send nothing. Zero means no limit.
	Timeout time.Duration
	// OnProgress, if not nil, is called with the number of additional bytes to expect and the number that have
	// just arrived. Calls may be concurrent.
	OnProgress func(expected, arrived int64)
}

// Result says what a bundle leaves out.
type Result struct {
	// Running has the IDs of builds that would have been selected if they had finished.
	Running []string
}

// Export writes a bundle to out.
func Export(ctx context.Context, builder grpc.ClientConnInterface, out io.Writer, options Options) (Result, error) {
	return export(ctx, builder, out, os.TempDir(), options)
}

// ExportFile writes a bundle to a file atomically.
func ExportFile(ctx context.Context, builder grpc.ClientConnInterface, path string, options Options) (Result, error) {
	// Write directly to a device or a pipe, and resolve a symlink. A rename would replace them with a plain file.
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
	out, err := renameio.NewPendingFile(path,
		renameio.WithTempDir(dir), renameio.WithPermissions(0o666), renameio.WithExistingPermissions())
	if err != nil {
		return Result{}, fmt.Errorf("cannot write %s: %w", path, errors.Unwrap(err))
	}
	defer out.Cleanup()                                    //nolint:errcheck // it matters only after another error
	result, err := export(ctx, builder, out, dir, options) // spool in dir, because $TMPDIR may be in memory
	if err != nil {
		return Result{}, err
	}
	return result, out.CloseAtomicallyReplace()
}

func export(ctx context.Context, builder grpc.ClientConnInterface, out io.Writer, dir string, options Options) (Result, error) {
	blobs := newSpool(dir)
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
	err = archive.Export(ctx, blobs, compressed, archive.WithManifest(root), archive.WithSkipDockerManifest())
	if err == nil {
		err = compressed.Close()
	}
	if err != nil {
		return Result{}, fmt.Errorf("writing the bundle: %w", err)
	}
	return Result{Running: found.running}, nil
}
