package fetch

// HeldBytes is the memory of the blocks that are kept.
func (b *Buffered) HeldBytes() (total int) {
	for _, block := range b.blocks.Values() {
		total += cap(block)
	}
	return total
}
