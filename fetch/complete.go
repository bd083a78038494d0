package fetch

import "context"

// CachedShare returns how much of the blob the cache holds, from 0 to 1.
func (r *Reader) CachedShare() float64 {
	var cached, all int64
	for i := range r.layout.Len() {
		chunk := r.layout.Chunk(i)
		if all += chunk.BlobLength; r.cache.has(chunk) {
			cached += chunk.BlobLength
		}
	}
	return float64(cached) / float64(max(all, 1))
}

// Complete fetches the chunks that the cache lacks, one request at a time.
func (r *Reader) Complete(ctx context.Context) error {
	for i := range r.layout.Len() {
		if f := r.background(i, true, r.missing); f != nil {
			if _, err := f.wait(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}

// Peek returns chunk i. Unlike ReadChunk, it leaves no trace in a profile.
func (r *Reader) Peek(ctx context.Context, i int) ([]byte, error) {
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	data := make([]byte, r.layout.Chunk(i).Size)
	_, err := r.read(ctx, i, data, 0, func(tryCache bool) *flight { return r.background(i, tryCache, r.missing) })
	return data, err
}

// background is the demand of a reader that is no step: it earns no read-ahead.
func (r *Reader) background(i int, tryCache bool, alsoWanted func(int) bool) *flight {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.flights[i] == nil && (!tryCache || r.missing(i)) {
		r.start(r.extend([]int{i}, maxWindow, alsoWanted), nil)
	}
	return r.watch(i)
}
