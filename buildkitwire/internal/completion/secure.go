package completion

import (
	"context"
	"io"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/mountserver"
)

// paceBesideBuilds, in bytes per second, leaves the link and the cores to steps.
const paceBesideBuilds = 32 << 20

func (c *Completer) secureChain(chain mountserver.Chain) {
	for _, layer := range chain {
		if !layer.IsLazy() {
			continue
		}
		if err := c.secure(c.ctx, layer); c.ctx.Err() != nil {
			return
		} else if err != nil {
			logrus.Warnf("layer %s still depends on its registry: %v", layer.Blob, err)
		} else {
			logrus.Infof("layer %s is local", layer.Blob)
		}
	}
}

// secure leaves either a lazy layer's blob or all its chunks on disk.
func (c *Completer) secure(ctx context.Context, layer mountserver.Layer) error {
	if err := c.securing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.securing.Release(1)
	if c.Catalog.IsKept(ctx, layer.Blob) {
		return nil
	}
	if complete, err := c.Server.Complete(ctx, layer); complete || err != nil {
		return err
	}
	return c.Catalog.Keep(ctx, layer.Blob, layer.Index.BlobSize, &pacer{isBusy: c.isBusy})
}

// keepBlob stores a lazy layer's blob, without which BuildKit would go on
// needing the cache that it came from.
func (c *Completer) keepBlob(ctx context.Context, layer mountserver.Layer) error {
	if err := c.secure(ctx, layer); err != nil || c.Catalog.IsKept(ctx, layer.Blob) {
		return err
	}
	err := c.Catalog.KeepFrom(ctx, layer.Blob, layer.Index.BlobSize, io.Discard, func() (io.ReadCloser, error) { return c.Server.Rebuild(ctx, layer) })
	if err == nil || ctx.Err() != nil {
		return err
	}
	logrus.Infof("layer %s is downloaded whole: %v", layer.Blob, err)
	return c.Catalog.Keep(ctx, layer.Blob, layer.Index.BlobSize, io.Discard)
}

// pacer slows down a copy that writes to it.
type pacer struct {
	isBusy func() bool
	owed   time.Duration
}

func (p *pacer) Write(data []byte) (int, error) {
	const shortestSleep = 20 * time.Millisecond
	if p.owed += time.Duration(len(data)) * time.Second / paceBesideBuilds; p.owed >= shortestSleep {
		if p.isBusy() {
			time.Sleep(p.owed)
		}
		p.owed = 0
	}
	return len(data), nil
}
