package fetch

// HeldBytes returns the memory used by the stored blocks.
func (b *Buffered) HeldBytes() (total int) {
	for _, block := range b.blocks.Values() {
		total += cap(block)
	}
	return total
}

// CachedShare returns how much of the blob the cache holds, from 0 to 1.
func (r *Reader) CachedShare() float64 {
	var cached, all int64
	for i := range r.layout.Len() {
		all += r.layout.Chunk(i).BlobLength
		if r.IsCached(i) {
			cached += r.layout.Chunk(i).BlobLength
		}
	}
	return float64(cached) / float64(all)
}
