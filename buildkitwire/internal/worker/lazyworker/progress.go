package lazyworker

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// series tracks the offers for one chain, which arrive one after another, lowest layer first.
type series struct {
	// entry shows the time that the offers take.
	entry          compat.ProgressEntry
	anticipated    map[digest.Digest]bool
	lazy, streamed int
	whyStreamed    string   // the reason for the first streamed layer
	extracted      []string // a notice for each extracted layer
}

// nextOffer identifies the offer that will continue a series.
type nextOffer struct {
	parent   string
	blob     digest.Digest
	sessions string
}

// takeSeries returns the series that waits for this offer, or else a new one.
func (w *Worker) takeSeries(ctx context.Context, o offer) *series {
	if waiting, ok := w.series.LoadAndDelete(nextOffer{o.parent, o.Blob, strings.Join(o.Sessions, " ")}); ok {
		return waiting
	}
	entry := compat.BeginEntry(ctx, "lazylayer: preparing layers for the next step")
	context.AfterFunc(ctx, entry.End)
	return &series{entry: entry, anticipated: map[digest.Digest]bool{}}
}

// continueSeries saves a series for the offer that follows o. If that offer never comes, the series is dropped when ctx
// ends.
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

// summarize writes one line to the build's progress and to the log, and ends the series.
func (s *series) summarize(ctx context.Context, extraction string) {
	defer s.entry.End()
	var parts []string
	switch {
	case s.lazy > 0 && s.streamed > 0:
		parts = []string{fmt.Sprintf("%s mounted lazily, %d streamed (%s)", layers(s.lazy), s.streamed, s.whyStreamed)}
	case s.lazy > 0:
		parts = []string{layers(s.lazy) + " mounted lazily"}
	case s.whyStreamed == snapshot.HasNoIndex: // this is what every first build sees of its base image
		parts = []string{layers(s.streamed) + " downloaded and mounted without extraction, as is usual for layers with no index"}
	case s.streamed > 0:
		parts = []string{fmt.Sprintf("%s downloaded and mounted without extraction (%s)", layers(s.streamed), s.whyStreamed)}
	}
	parts = append(parts, s.extracted...)
	if extraction != "" {
		parts = append(parts, extraction)
	}
	builds.Tell(ctx, strings.Join(parts, "; "))
}

func layers(count int) string {
	if count == 1 {
		return "1 layer"
	}
	return fmt.Sprintf("%d layers", count)
}

// showProgress shows a layer's download in the build's progress.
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
			status.Current = int(s.worker.downloader.DownloadedBytes(ctx, l.Blob))
			if s.worker.blobs.IsStored(ctx, l.Blob) {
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
