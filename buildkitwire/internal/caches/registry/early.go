package registry

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/compress"
)

const (
	// A blob smaller than minStreamedSize is not streamed. It is uploaded once complete, after a check that the
	// registry lacks it.
	minStreamedSize = 2 << 20
	// parallelEarlyUploads leaves some of BuildKit's four connections to a registry for the steps.
	parallelEarlyUploads = 2
)

// earlyUploads uploads blobs while they are being compressed. This is only an optimization: the export uploads any
// blob whose early upload failed.
type earlyUploads struct {
	hosts docker.RegistryHosts
	name  reference.Named
	turns chan struct{}

	mu  sync.Mutex
	all []*earlyUpload
}

type earlyUpload struct {
	blob *compress.Blob
	// hasBegun is set when the early upload starts. The export also sets it, to keep the early upload from starting.
	hasBegun bool
	done     chan struct{}
	err      error
}

var errLeftToExport = errors.New("the export sends it")

func newEarlyUploads(hosts docker.RegistryHosts, name reference.Named) *earlyUploads {
	return &earlyUploads{hosts: hosts, name: name, turns: make(chan struct{}, parallelEarlyUploads)}
}

// SendEarly implements compress.Sender.
func (e *earlyUploads) SendEarly(ctx context.Context, blob *compress.Blob) {
	u := &earlyUpload{blob: blob, done: make(chan struct{})}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.all = append(e.all, u)
	go func() {
		defer close(u.done)
		if u.err = e.send(ctx, u); u.err != nil && ctx.Err() == nil && !errors.Is(u.err, errLeftToExport) {
			bklog.G(ctx).Infof("a layer is left for the export to send: %v", u.err)
		}
	}()
}

func (e *earlyUploads) send(ctx context.Context, u *earlyUpload) error {
	if _, err := u.blob.Await(ctx, minStreamedSize); err != nil {
		return errLeftToExport
	}
	select {
	case e.turns <- struct{}{}:
		defer func() { <-e.turns }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	e.mu.Lock()
	isLate := u.hasBegun
	u.hasBegun = true
	e.mu.Unlock()
	if isLate {
		return errLeftToExport
	}
	return streamBlob(ctx, e.hosts, e.name, u.blob)
}

// takeOver is called by the export for each blob that it needs. If the blob's early upload has started, takeOver
// returns a function that waits for that upload. Otherwise it returns nil, and the early upload never starts.
func (e *earlyUploads) takeOver(blob digest.Digest) (wasSent func(context.Context) bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.all = slices.DeleteFunc(e.all, func(u *earlyUpload) bool {
		if desc, ok := u.blob.Descriptor(); !ok || desc.Digest != blob {
			return false
		}
		if u.hasBegun {
			wasSent = func(ctx context.Context) bool {
				select {
				case <-u.done:
					return u.err == nil
				case <-ctx.Done():
					return false
				}
			}
		}
		u.hasBegun = true
		return true
	})
	return wasSent
}
