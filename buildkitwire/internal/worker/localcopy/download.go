package localcopy

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// download fully downloads a chain's lazy layers, so that they no longer depend on their sources. The download is
// throttled while the step runs.
func (s *Scheduler) download(step context.Context, chain layer.Chain) {
	s.downloading.Lock()
	defer s.downloading.Unlock()
	for _, l := range chain {
		if !l.IsLazy() || s.Blobs.IsStored(s.ctx, l.Blob) {
			continue
		}
		switch err := s.downloadFully(step, l); {
		case s.ctx.Err() != nil:
			return
		case err != nil:
			logrus.Warnf("layer %s still depends on its registry: %v", l.Blob, err)
		default:
			s.Table.FetchedToItsEnd(l)
			logrus.Infof("layer %s is local", l.Blob)
		}
	}
}

// downloadFully fully downloads one layer. If the disk has room for both the chunks and the blob, the download goes
// through the chunk cache, so that the step's own reads can share its requests.
func (s *Scheduler) downloadFully(step context.Context, l layer.Layer) error {
	if s.CheckRoom(s.ctx, 2*l.Size()) == nil {
		if err := s.Server.FetchRemaining(s.ctx, l); err != nil {
			return err
		}
	} else if err := s.CheckRoom(s.ctx, l.Size()); err != nil {
		return err
	}
	return s.storeBlob(ranges.InBackground(s.ctx), l, &pacer{step: step, start: time.Now()})
}

// StoreNow downloads the blobs of some layers at full speed, as far as the disk has room.
func (s *Scheduler) StoreNow(ctx context.Context, layers []layer.Layer) {
	var downloads sync.WaitGroup
	var growth int64
	for _, l := range layers {
		if s.Blobs.IsStored(ctx, l.Blob) {
			continue
		}
		growth += l.Size()
		_, err := s.checkDisk(growth)
		downloads.Go(func() {
			if err == nil {
				err = s.Downloader.Download(ctx, l.Blob, l.Size(), io.Discard)
			}
			if err != nil {
				logrus.Warnf("layer %s is a hit only for builds that import its cache: %v", l.Blob, err)
			}
		})
	}
	downloads.Wait()
}

// pacer throttles a download while a step runs, to leave the step enough bandwidth and CPU.
type pacer struct {
	step    context.Context
	start   time.Time
	written float64
}

func (p *pacer) Write(data []byte) (int, error) {
	p.written += float64(len(data))
	due := p.start.Add(time.Duration(p.written / protocol.PaceBesideSteps * float64(time.Second)))
	select {
	case <-time.After(time.Until(due)):
	case <-p.step.Done():
	}
	return len(data), nil
}

// storeBlob puts a lazy layer's blob into the content store. Without the blob, BuildKit would keep depending on the
// cache that the layer came from. The blob is also written to dest.
func (s *Scheduler) storeBlob(ctx context.Context, l layer.Layer, dest io.Writer) error {
	_ = s.Server.Reopen(ctx, l) // if it fails, the layer's chunks are downloaded again
	return s.Downloader.Download(ctx, l.Blob, l.Size(), dest)
}
