package steplist

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/binary"
	"slices"
)

// table is an invertible Bloom lookup table. Each entry is added to three cells. When a second set is subtracted, the
// entries that both sets have cancel out. The rest can be recovered if there are few, however large the sets are.
type table []byte

// A cell holds a count modulo 256, the XOR of its entries, and the XOR of a check value for each of them.
const (
	checkOffset   = 1 + len(entry{})
	cellSize      = checkOffset + 4
	cellsPerEntry = 3
)

// add takes a count of 1 or -1.
func (t table) add(e entry, count int8) {
	sum, cellsPerPart := sha256.Sum256(e[:]), uint32(len(t)/cellSize/cellsPerEntry)
	for part := range uint32(cellsPerEntry) {
		position := part*cellsPerPart + binary.BigEndian.Uint32(sum[4+4*part:])%cellsPerPart
		cell := t[int(position)*cellSize:][:cellSize]
		cell[0] += byte(count)
		subtle.XORBytes(cell[1:checkOffset], cell[1:checkOffset], e[:])
		subtle.XORBytes(cell[checkOffset:], cell[checkOffset:], sum[:4])
	}
}

// recoverEntries repeatedly removes an entry that is alone in a cell. isEmptied reports whether that has found them all.
func (t table) recoverEntries() (added, subtracted []entry, isEmptied bool) {
	for range len(t) / cellSize { // this bound stops a forged table, which could go on for ever
		e, count := t.findSingleEntry()
		if count == 0 {
			break
		}
		t.add(e, -count)
		if count > 0 {
			added = append(added, e)
		} else {
			subtracted = append(subtracted, e)
		}
	}
	return added, subtracted, !slices.ContainsFunc(t, func(b byte) bool { return b != 0 })
}

// findSingleEntry returns a count of 0 if no cell holds exactly one entry.
func (t table) findSingleEntry() (_ entry, count int8) {
	for cell := range slices.Chunk(t, cellSize) {
		if count := int8(cell[0]); count == 1 || count == -1 {
			if sum := sha256.Sum256(cell[1:checkOffset]); slices.Equal(sum[:4], cell[checkOffset:]) {
				return entry(cell[1:checkOffset]), count
			}
		}
	}
	return entry{}, 0
}
