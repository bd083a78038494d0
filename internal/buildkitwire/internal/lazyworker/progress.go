package lazyworker

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
)

// series is the offers for one chain. They come one after another, with one context.
type series struct {
	anticipated    map[digest.Digest]bool
	lazy, streamed int
	whyStreamed    string // of the first
}

func (l *Layers) seriesOf(ctx context.Context) *series {
	offers, known := l.series.LoadOrStore(ctx.Done(), &series{anticipated: map[digest.Digest]bool{}})
	if !known {
		context.AfterFunc(ctx, func() { l.series.Delete(ctx.Done()) })
	}
	return offers
}

func (s *series) count(whyNotLazy string) {
	if whyNotLazy == "" {
		s.lazy++
	} else {
		s.streamed, s.whyStreamed = s.streamed+1, cmp.Or(s.whyStreamed, whyNotLazy)
	}
}

// summarize writes one line to the build's progress, and to the log.
func (s *series) summarize(ctx context.Context, extraction string) {
	line := fmt.Sprintf("lazylayer: %d layers mounted lazily", s.lazy)
	if s.lazy == 1 {
		line = "lazylayer: 1 layer mounted lazily"
	}
	if s.streamed > 0 {
		line += fmt.Sprintf(", %d streamed (%s)", s.streamed, s.whyStreamed)
	}
	if extraction != "" {
		line += "; " + extraction
	}
	bklog.G(ctx).Info(line)
	_ = progress.OneOff(ctx, line)(nil)
}

// showProgress follows a download in the build's output.
func (s workerSnapshotter) showProgress(ctx context.Context, layer mountserver.Layer) (stop func()) {
	output, _, _ := progress.NewFromContext(ctx)
	id, status := "streaming "+layer.Blob.String(), progress.Status{Total: int(layer.Index.BlobSize), Started: new(time.Now())}
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		defer output.Close()
		for ticks := time.Tick(150 * time.Millisecond); status.Completed == nil; {
			select {
			case <-ticks:
			case <-stopping:
				status.Completed = new(time.Now())
			}
			if status.Current = int(s.layers.catalog.KeptSoFar(ctx, layer.Blob)); s.layers.catalog.IsKept(ctx, layer.Blob) {
				status.Current = status.Total
			}
			_ = output.Write(id, status)
		}
	}()
	return func() {
		close(stopping)
		<-stopped
	}
}
