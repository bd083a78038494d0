package completion

import (
	"context"
	"io"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/ledger"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
)

// secure makes a chain independent of its sources: first its files, and then its blobs,
// which exports need. It goes slowly for as long as the step runs.
func (c *Completer) secure(step context.Context, chain mountserver.Chain) {
	c.eachUnstored(chain, func(layer mountserver.Layer) error {
		if err := c.makeLocal(step, layer); err != nil {
			return err
		}
		c.Ledger.Serve(layer.Blob, layer.Index.BlobSize, ledger.Local, "a long step ran on it, so the rest was fetched")
		logrus.Infof("layer %s is local", layer.Blob)
		return nil
	})
	c.mu.Lock()
	defer c.mu.Unlock()
	c.later(c.ctx, func() { // making a blob from chunks takes the cores from the step
		c.eachUnstored(chain, func(layer mountserver.Layer) error {
			err := c.keepBlob(c.ctx, layer)
			if err == nil {
				logrus.Infof("layer %s is stored", layer.Blob)
			}
			return err
		})
	})
}

func (c *Completer) eachUnstored(chain mountserver.Chain, work func(mountserver.Layer) error) {
	c.securing.Lock()
	defer c.securing.Unlock()
	for _, layer := range chain {
		if !layer.IsLazy() || c.Catalog.IsKept(c.ctx, layer.Blob) {
			continue
		}
		if err := work(layer); c.ctx.Err() != nil {
			return
		} else if err != nil {
			logrus.Warnf("layer %s still depends on its registry: %v", layer.Blob, err)
		}
	}
}

func (c *Completer) makeLocal(step context.Context, layer mountserver.Layer) error {
	if allHeld, err := c.Server.Complete(c.ctx, layer); err != nil || allHeld {
		return err
	}
	// Most of it is missing, or the chunk cache cannot hold it.
	return c.Catalog.Keep(c.ctx, layer.Blob, layer.Index.BlobSize, &pacer{step: step, start: time.Now()})
}

// pacer holds a download to the pace that leaves a running step the link and the cores.
type pacer struct {
	step    context.Context
	start   time.Time
	written float64
}

func (p *pacer) Write(data []byte) (int, error) {
	p.written += float64(len(data))
	due := p.start.Add(time.Duration(p.written / mountserver.PaceBesideSteps * float64(time.Second)))
	select {
	case <-time.After(time.Until(due)):
	case <-p.step.Done():
	}
	return len(data), nil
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
