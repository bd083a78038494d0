package fetch

import (
	"context"
	"time"
)

// IsCached reports whether chunk i is likely to be read without a request.
func (r *Reader) IsCached(i int) bool { return r.cache.has(r.layout.Chunk(i)) }

// Complete fetches the chunks that the cache lacks, one request at a time, and
// no faster than bytesPerSecond unless that is zero.
func (r *Reader) Complete(ctx context.Context, bytesPerSecond int64) error {
	for i := range r.layout.Len() {
		f := r.background(i, true, r.missing)
		if f == nil {
			continue
		}
		if _, err := f.wait(ctx); err != nil {
			return err
		}
		if bytesPerSecond > 0 && f.requested > 0 {
			select {
			case <-time.After(time.Duration(f.requested) * time.Second / time.Duration(bytesPerSecond)):
			case <-ctx.Done():
			}
		}
	}
	return nil
}

// background is the demand function for reads that do not come from a step. Such reads earn no read-ahead credit.
func (r *Reader) background(i int, tryCache bool, alsoWanted func(int) bool) *flight {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.flights[i] != nil || tryCache && !r.missing(i) {
		return r.watch(i)
	}
	run := r.extend([]int{i}, maxWindow, alsoWanted)
	r.start(run, false, nil)
	f := r.watch(i)
	f.requested = r.blobSpan(run)
	return f
}
