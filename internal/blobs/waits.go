package blobs

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/internal/ranges"
)

// Show shows in a step's progress which hosts the reads of some blobs are waiting for, until stop is called. It is
// needed for reads from the FUSE server. Any other read shows its waits in the progress of its own context.
func (w *Waits) Show(ctx context.Context, concerns func(blob digest.Digest) bool) (stop func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	v := &viewer{ctx: ctx, concerns: concerns, shown: map[string]func(error) error{}}
	w.viewers = append(w.viewers, v)
	v.update(w.lines)
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.viewers = slices.DeleteFunc(w.viewers, func(other *viewer) bool { return other == v })
		v.update(nil)
	}
}

// Waits holds a line of progress for each read that is waiting. Lines with the same text are shown once. The zero
// value is ready to use.
type Waits struct {
	mu      sync.Mutex
	lines   []*line
	viewers []*viewer
}

type line struct {
	blob digest.Digest
	text string
}

type viewer struct {
	ctx      context.Context
	concerns func(digest.Digest) bool
	shown    map[string]func(error) error // for each text shown, the function that ends it
}

// Report shows, in the progress of ctx and in the log, which host a call other than a blob read is waiting for.
func (w *Waits) Report(ctx context.Context, wait ranges.Wait) (over func()) {
	return w.begin(ctx, "", wait)
}

func (w *Waits) begin(ctx context.Context, blob digest.Digest, wait ranges.Wait) (over func()) {
	return w.show(ctx, blob, fmt.Sprintf("lazylayer: waiting for %s: %s", wait.Host, wait.Cause))
}

func (w *Waits) show(ctx context.Context, blob digest.Digest, text string) (over func()) {
	own, added := progress.OneOff(ctx, text), &line{blob, text}
	w.change(func() {
		if !slices.ContainsFunc(w.lines, func(l *line) bool { return l.text == text }) {
			logrus.Warn(text)
		}
		w.lines = append(w.lines, added)
	})
	return func() {
		_ = own(nil)
		w.change(func() { w.lines = slices.DeleteFunc(w.lines, func(l *line) bool { return l == added }) })
	}
}

func (w *Waits) change(apply func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	apply()
	for _, v := range w.viewers {
		v.update(w.lines)
	}
}

func (v *viewer) update(lines []*line) {
	current := map[string]bool{}
	for _, l := range lines {
		if !v.concerns(l.blob) {
			continue
		}
		current[l.text] = true
		if v.shown[l.text] == nil {
			v.shown[l.text] = progress.OneOff(v.ctx, l.text)
		}
	}
	for text, end := range v.shown {
		if !current[text] {
			_ = end(nil)
			delete(v.shown, text)
		}
	}
}
