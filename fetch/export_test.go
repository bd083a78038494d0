package fetch

// HeldBytes returns the memory used by the stored blocks.
func (b *Buffered) HeldBytes() (total int) {
	for _, block := range b.blocks.Values() {
		total += cap(block)
	}
	return total
}
