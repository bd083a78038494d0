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

// opening is the state of a layer or stack that is opened once and shared by all its users. The layer or stack is
// dropped when nothing has held or used it for a while.
type opening struct {
	ready chan struct{}
	err   error

	// Guarded by openLayers.mu.
	holders  int
	lastUsed time.Time
	unwanted bool // its snapshot was removed, and nobody has requested it since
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
	tar    *tarFile // set only for a streamed layer
	isPack bool

	failed   atomic.Bool  // a read has failed since the blob was last found available
	used     atomic.Bool  // a build has needed its files, so its reads count as an access profile
	replayed atomic.Value // the text of the latest profile

	// Guarded by openLayers.mu.
	callers int
	abandon context.CancelFunc
}

func (l *openLayer) open(ctx context.Context, described layer.Layer, all *openLayers) {
	defer close(l.ready)
	if described.IsLazy() {
		l.Layer, l.err = fs.OpenLayer(ctx, described.Blob.String(), l.source, described.Index, all.cache)
		l.isPack = described.IsPack
		if l.isPack && l.err == nil {
			l.DropEntries()
		}
	} else {
		l.Layer, l.tar, l.err = stream(ctx, described, l.source, all.stateDir)
	}
}

func (l *openLayer) hasChunks() bool { return l.key.IsLazy() && l.isReady() && l.err == nil }

// worthRetrying reports whether opening the layer failed for a reason that may be temporary.
func (l *openLayer) worthRetrying() bool {
	return l.isReady() && l.err != nil && !errors.Is(l.err, index.ErrUnsupported)
}

// recheck probes the blob if an earlier read from it failed. A deleted blob then causes a cache miss, instead of
// failing one build after another.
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
