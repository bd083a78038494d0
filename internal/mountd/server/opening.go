package server

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// opening is something that is made once, for all who want it, and dropped
// when nothing has held or used it for a while.
type opening struct {
	ready chan struct{}
	err   error

	// Guarded by openLayers.mu.
	holders  int
	lastUsed time.Time
	unwanted bool // its snapshot has gone, and nobody has asked for it since
}

func (o *opening) wait(ctx context.Context) error {
	select {
	case <-o.ready:
		return o.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (o *opening) isReady() bool {
	select {
	case <-o.ready:
		return true
	default:
		return false
	}
}

func (o *opening) isIdle() bool {
	return o.holders == 0 && o.isReady() && (o.unwanted || time.Since(o.lastUsed) > idleLifetime)
}

// openLayer is a lazy or streamed layer.
type openLayer struct {
	opening
	key    layer.Layer
	source protocol.BlobSource
	*fs.Layer
	tar *tarFile // of a streamed layer

	failed atomic.Bool // a read has failed since the blob last answered
	used   atomic.Bool // a build has needed its files, so that what it read is a profile

	// Guarded by openLayers.mu.
	callers  int
	abandon  context.CancelFunc
	replayed fetch.Profile
}

func (l *openLayer) open(ctx context.Context, described layer.Layer, all *openLayers) {
	defer close(l.ready)
	if described.IsLazy() {
		l.Layer, l.err = fs.OpenLayer(ctx, described.Blob.String(), l.source, described.Index, all.cache)
	} else {
		l.Layer, l.tar, l.err = stream(ctx, described, l.source, all.stateDir)
	}
}

// worthRetrying reports whether the layer is unusable for a reason that may pass.
func (l *openLayer) worthRetrying() bool {
	return l.isReady() && l.err != nil && !errors.Is(l.err, index.ErrUnsupported)
}

// recheck asks for a blob that has let a read down, so that one which has gone
// becomes a cache miss and does not fail build after build.
func (l *openLayer) recheck(ctx context.Context) error {
	if !l.failed.Load() {
		return nil
	}
	if err := fetch.Probe(ctx, l.source, l.key.Index.BlobSize); err != nil {
		return fmt.Errorf("layer %s: %w", l.key.Blob, err)
	}
	l.failed.Store(false)
	return nil
}
