package completion

import (
	"context"
	"io"

	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/ledger"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/mountserver"
)

// secure fetches the rest of a chain's chunks. A step that wants one meanwhile
// shares the download.
func (c *Completer) secure(chain mountserver.Chain) {
	c.securing.Lock()
	defer c.securing.Unlock()
	for _, layer := range chain {
		if !layer.IsLazy() || c.Catalog.IsKept(c.ctx, layer.Blob) {
			continue
		}
		if err := c.makeLocal(layer); c.ctx.Err() != nil {
			return
		} else if err != nil {
			logrus.Warnf("layer %s still depends on its registry: %v", layer.Blob, err)
		} else {
			c.Ledger.Serve(layer.Blob, layer.Index.BlobSize, ledger.Local, "a long step ran on it, so all its chunks were fetched")
			logrus.Infof("layer %s is local", layer.Blob)
		}
	}
}

func (c *Completer) makeLocal(layer mountserver.Layer) error {
	if allHeld, err := c.Server.Complete(c.ctx, layer); err != nil || allHeld {
		return err
	}
	// The chunk cache is too small, or cannot be written.
	return c.Catalog.Keep(c.ctx, layer.Blob, layer.Index.BlobSize, io.Discard)
}

// keepBlob stores a lazy layer's blob, without which BuildKit would go on
// needing the cache that it came from.
func (c *Completer) keepBlob(ctx context.Context, layer mountserver.Layer) error {
	if c.Catalog.IsKept(ctx, layer.Blob) {
		return nil
	}
	rebuilt, err := c.Server.Rebuild(ctx, layer) // first, since its reads may have the blob stored too
	if err == nil {
		defer rebuilt.Close()
		err = c.Catalog.KeepFrom(ctx, layer.Blob, layer.Index.BlobSize, io.Discard, func() (io.ReadCloser, error) { return rebuilt, nil })
	}
	if err == nil || ctx.Err() != nil {
		return err
	}
	logrus.Debugf("layer %s is downloaded whole: %v", layer.Blob, err)
	return c.Catalog.Keep(ctx, layer.Blob, layer.Index.BlobSize, io.Discard)
}
