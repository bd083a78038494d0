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
	// A blob that ends before it has minStreamedSize bytes is asked after before it is sent.
	minStreamedSize = 2 << 20
	// parallelEarlyUploads leaves some of BuildKit's four connections to a registry for the steps.
	parallelEarlyUploads = 2
)

// earlyUploads sends blobs while they are being compressed. It is only a head start: the export sends whatever has failed here.
type earlyUploads struct {
	hosts docker.RegistryHosts
	name  reference.Named
	turns chan struct{}

	mu  sync.Mutex
	all []*earlyUpload
}

type earlyUpload struct {
	blob *compress.Blob
	// hasBegun is set by the upload, or by the export if it gets there first.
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

// takeOver is called by the export for each blob that it needs. If an upload of that one
// has begun, it returns a function that waits for it. Otherwise it returns nil, and none will.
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
