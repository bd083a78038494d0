package lazyworker

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/moby/buildkit/util/bklog"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/layer"
)

// series is the offers for one chain. They come one after another, lowest first.
type series struct {
	anticipated    map[digest.Digest]bool
	lazy, streamed int
	whyStreamed    string   // of the first
	extracted      []string // a notice for each
}

// nextOffer is the one that continues a series.
type nextOffer struct {
	parent   string
	blob     digest.Digest
	sessions string
}

// takeSeries returns the series that waits for this offer, or else a new one.
func (w *Worker) takeSeries(o offer) *series {
	if waiting, ok := w.series.LoadAndDelete(nextOffer{o.parent, o.Blob, strings.Join(o.Sessions, " ")}); ok {
		return waiting
	}
	return &series{anticipated: map[digest.Digest]bool{}}
}

// continueSeries leaves a series for the offer after o. If that never comes, it is dropped when ctx ends.
func (w *Worker) continueSeries(ctx context.Context, o offer, offers *series) {
	next := nextOffer{o.target, o.Above[0], strings.Join(o.Sessions, " ")}
	w.series.Store(next, offers)
	context.AfterFunc(ctx, func() { w.series.CompareAndDelete(next, offers) })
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
	for _, notice := range s.extracted {
		line += "; " + notice
	}
	if extraction != "" {
		line += "; " + extraction
	}
	bklog.G(ctx).Info(line)
	_ = progress.OneOff(ctx, line)(nil)
}

// showProgress follows a download in the build's output.
func (s workerSnapshotter) showProgress(ctx context.Context, l layer.Layer) (stop func()) {
	output, _, _ := progress.NewFromContext(ctx)
	id, status := "streaming "+l.Blob.String(), progress.Status{Total: int(l.Size()), Started: new(time.Now())}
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
			if status.Current = int(s.worker.catalog.DownloadedBytes(ctx, l.Blob)); s.worker.catalog.IsStored(ctx, l.Blob) {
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
