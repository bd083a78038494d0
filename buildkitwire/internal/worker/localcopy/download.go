package localcopy

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

// download makes a chain independent of its sources: first its files, and then its blobs,
// which exports need. It goes slowly for as long as the step runs.
func (s *Scheduler) download(step context.Context, chain layer.Chain) {
	s.eachUnstored(chain, func(l layer.Layer) error {
		if err := s.makeLocal(step, l); err != nil {
			return err
		}
		s.Table.FetchedToItsEnd(l)
		logrus.Infof("layer %s is local", l.Blob)
		return nil
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.later(s.ctx, func() { // making a blob from chunks takes the cores from the step
		s.eachUnstored(chain, func(l layer.Layer) error {
			err := s.storeBlob(s.ctx, l)
			if err == nil {
				logrus.Infof("layer %s is stored", l.Blob)
			}
			return err
		})
	})
}

// StoreNow downloads the blobs of some layers at full speed, as far as the disk has room.
func (s *Scheduler) StoreNow(ctx context.Context, layers []layer.Layer) {
	var downloads sync.WaitGroup
	var growth int64
	for _, l := range layers {
		if s.Catalog.IsStored(ctx, l.Blob) {
			continue
		}
		growth += l.Size()
		_, err := s.checkDisk(growth)
		downloads.Go(func() {
			if err == nil {
				err = s.Catalog.Download(ctx, l.Blob, l.Size(), io.Discard)
			}
			if err != nil {
				logrus.Warnf("layer %s is a hit only for builds that import its cache: %v", l.Blob, err)
			}
		})
	}
	downloads.Wait()
}

func (s *Scheduler) eachUnstored(chain layer.Chain, work func(layer.Layer) error) {
	s.downloading.Lock()
	defer s.downloading.Unlock()
	for _, l := range chain {
		if !l.IsLazy() || s.Catalog.IsStored(s.ctx, l.Blob) {
			continue
		}
		err := s.checkRoom(s.ctx, l.Size())
		if err == nil {
			err = work(l)
		}
		if s.ctx.Err() != nil {
			return
		} else if err != nil {
			logrus.Warnf("layer %s still depends on its registry: %v", l.Blob, err)
		}
	}
}

func (s *Scheduler) makeLocal(step context.Context, l layer.Layer) error {
	if allHeld, err := s.Server.FetchRemaining(s.ctx, l); err != nil || allHeld {
		return err
	}
	// Most of it is missing, or the chunk cache cannot hold it.
	return s.Catalog.Download(s.ctx, l.Blob, l.Size(), &pacer{step: step, start: time.Now()})
}

// pacer holds a download to the pace that leaves a running step the link and the cores.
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

// storeBlob stores a lazy layer's blob, without which BuildKit would go on
// needing the cache that it came from.
func (s *Scheduler) storeBlob(ctx context.Context, l layer.Layer) error {
	if s.Catalog.IsStored(ctx, l.Blob) {
		return nil
	}
	rebuilt, err := s.Server.RebuildBlob(ctx, l) // first, since its reads may have the blob stored too
	if err == nil {
		defer rebuilt.Close()
		err = s.Catalog.StoreFrom(ctx, l.Blob, l.Size(), io.Discard, func() (io.ReadCloser, error) { return rebuilt, nil })
	}
	if err == nil || ctx.Err() != nil {
		return err
	}
	logrus.Debugf("layer %s is downloaded whole: %v", l.Blob, err)
	return s.Catalog.Download(ctx, l.Blob, l.Size(), io.Discard)
}
