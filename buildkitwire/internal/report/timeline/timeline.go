// Package timeline records when each entry of a build's progress was active, and ends the progress with a summary of
// where the time went.
package timeline

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	controlapi "github.com/moby/buildkit/api/services/control"
	"github.com/opencontainers/go-digest"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// Entry is a numbered entry of the progress: a step, an import, an export or the like.
type Entry struct {
	Vertex digest.Digest
	// Name has build arguments expanded, so it may appear only in the progress.
	Name string
	// WasCached is set if the progress has ever shown the entry as cached.
	WasCached bool
	Error     string
	// periods has one period for each time that the entry was active.
	periods []period
}

type period struct{ start, end time.Time }

// Duration returns how long at least one of the entries was active.
func Duration(entries ...Entry) (total time.Duration) {
	var periods []period
	for _, e := range entries {
		periods = append(periods, e.periods...)
	}
	slices.SortFunc(periods, func(a, b period) int { return a.start.Compare(b.start) })
	var counted time.Time
	for _, p := range periods {
		if p.start.After(counted) {
			counted = p.start
		}
		if p.end.After(counted) {
			total, counted = total+p.end.Sub(counted), p.end
		}
	}
	return total
}

// Recorder reads one build's progress, as a client would.
type Recorder struct {
	// The embedded stream is nil. BuildKit calls only the methods below.
	grpc.ServerStream
	ctx  context.Context
	stop context.CancelFunc
	done chan struct{}

	mu      sync.Mutex
	entries []*Entry // in the order in which they started
	byID    map[string]*Entry
	shown   map[string]bool // our own lines
}

// Record starts to follow the build with the given ref, which is about to begin.
func Record(ctx context.Context, server controlapi.ControlServer, ref string) *Recorder {
	r := &Recorder{done: make(chan struct{}), byID: map[string]*Entry{}, shown: map[string]bool{}}
	r.ctx, r.stop = context.WithCancel(context.WithoutCancel(ctx))
	go func() {
		defer close(r.done)
		_ = server.Status(&controlapi.StatusRequest{Ref: ref}, r) // it fails if the build never began
	}()
	return r
}

// Context implements grpc.ServerStream.
func (r *Recorder) Context() context.Context { return r.ctx }

// SendHeader implements grpc.ServerStream.
func (*Recorder) SendHeader(metadata.MD) error { return nil }

// SendMsg implements grpc.ServerStream.
func (r *Recorder) SendMsg(message any) error { return r.Send(message.(*controlapi.StatusResponse)) }

// Send implements controlapi.Control_StatusServer.
func (r *Recorder) Send(update *controlapi.StatusResponse) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, status := range update.GetStatuses() {
		if strings.HasPrefix(status.GetID(), "lazylayer: ") {
			r.shown[status.GetID()] = true
		}
	}
	for _, v := range update.GetVertexes() {
		if v.GetStarted() == nil {
			continue
		}
		entry := r.byID[v.GetDigest()]
		if entry == nil {
			entry = &Entry{Vertex: digest.Digest(v.GetDigest()), Name: v.GetName()}
			r.entries, r.byID[v.GetDigest()] = append(r.entries, entry), entry
		}
		if v.GetCompleted() != nil { // BuildKit completes all entries when the build ends
			entry.periods = append(entry.periods, period{v.GetStarted().AsTime(), v.GetCompleted().AsTime()})
			entry.WasCached, entry.Error = entry.WasCached || v.GetCached(), v.GetError()
		}
	}
	return nil
}

// HasShown reports whether the progress has had a line of ours.
func (r *Recorder) HasShown(line string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.shown[line]
}

// Entries waits for the rest of the progress. It is called once the build has ended.
func (r *Recorder) Entries(hasSucceeded bool) (entries []Entry) {
	defer r.stop() // BuildKit never closes the progress of a build that it has refused
	r.mu.Lock()
	hasBegun := hasSucceeded || len(r.entries) > 0
	r.mu.Unlock()
	if hasBegun { // otherwise there may be no end to wait for
		<-r.done
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, entry := range r.entries {
		entries = append(entries, *entry)
	}
	return entries
}
