package snapshotter

import (
	"errors"
	"time"

	"github.com/containerd/errdefs"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/ledger"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
)

// NoIndex is the usual reason why a layer is streamed.
const NoIndex = "it has no zstd:chunked index"

// Choices are the ways in which one layer may be served, as far as its snapshot's
// name allows. One that is not allowed is the zero Layer.
type Choices struct {
	Lazy, Streamed mountserver.Layer
	// WhyNotLazy goes with a zero Lazy.
	WhyNotLazy string
}

// First is the one that is tried first.
func (c Choices) First() mountserver.Layer {
	if c.Lazy.IsLazy() {
		return c.Lazy
	}
	return c.Streamed
}

// Serve calls prepare for the best choice that works, and records it. prepare
// succeeds by returning ErrAlreadyExists, and so does Serve. If the layer is
// then streamed, whyNotLazy says why.
func (c Choices) Serve(account *ledger.Ledger, prepare func(mountserver.Layer) error) (whyNotLazy string, err error) {
	layer, start := c.First(), time.Now()
	defer func() { account.Waited(layer.Blob, time.Since(start)) }()
	whyNotLazy, err = c.WhyNotLazy, prepare(layer)
	if declined, ok := errors.AsType[*mountserver.Declined](err); ok && declined.ForItsIndex && c.Streamed.IsStreamed() {
		layer = c.Streamed
		whyNotLazy, err = declined.Reason, prepare(layer)
	}
	switch {
	case !errdefs.IsAlreadyExists(err):
	case layer.IsLazy():
		account.Serve(layer.Blob, layer.Index.BlobSize, ledger.Lazy, "it has an index")
		return "", err
	default:
		account.Serve(layer.Blob, layer.Index.BlobSize, ledger.Streamed, whyNotLazy)
	}
	return whyNotLazy, err
}
