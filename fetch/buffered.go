package fetch

import (
	"context"
	"errors"
	"io"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

const (
	// MaxBuffered is the most memory that a [Buffered] blob holds.
	MaxBuffered = 4 << 20
	// MaxInFlight is the part of MaxBuffered that is reserved for data that the source has received but that
	// has not been read yet.
	MaxInFlight = 3 << 20

	blockSize  = 32 << 10
	windowSize = 512 << 10
)

// Buffered is an io.ReaderAt that turns many small reads into few range requests. Reading a blob from front to
// back, in pieces of any size, takes one request. So does reading a blob that fits in [MaxBuffered], in any
// order. Other reads fetch the aligned window around them. Buffered does not verify what it reads.
type Buffered struct {
	ctx    context.Context
	source Source
	size   int64

	mu          sync.Mutex
	blocks      *simplelru.LRU[int64, []byte] // by offset
	lastReadEnd int64
	// The open range request, if any, and the offsets of its unread part.
	body              io.ReadCloser
	bodyNext, bodyEnd int64
}

// NewBuffered returns a Buffered for a blob of the given size. No request is made until the first read.
func NewBuffered(ctx context.Context, source Source, size int64) *Buffered {
	blocks, _ := simplelru.NewLRU[int64, []byte](MaxBuffered/blockSize, nil) // the size is positive
	return &Buffered{ctx: ctx, source: source, size: size, blocks: blocks}
}

// Size returns the size of the blob.
func (b *Buffered) Size() int64 { return b.size }

// ReadAt implements io.ReaderAt.
func (b *Buffered) ReadAt(dest []byte, offset int64) (n int, err error) {
	if offset < 0 {
		return 0, errors.New("a read at a negative offset")
	}
	if offset >= b.size {
		return 0, io.EOF
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	end := offset + min(int64(len(dest)), b.size-offset)
	isSequential := offset == b.lastReadEnd
	for offset < end {
		start := offset - offset%blockSize
		block, held := b.blocks.Get(start)
		if !held {
			if block, err = b.fetchBlock(start, end, isSequential); err != nil {
				b.endRange()
				return n, err
			}
		}
		copied := copy(dest[n:], block[offset-start:])
		n, offset = n+copied, offset+int64(copied)
	}
	b.lastReadEnd = end
	if n < len(dest) {
		return n, io.EOF
	}
	return n, nil
}

func (b *Buffered) fetchBlock(start, readEnd int64, isSequential bool) (block []byte, err error) {
	if !b.rangeLeadsTo(start) {
		b.endRange()
		from, to := b.plan(start, readEnd, isSequential)
		body, err := b.source.ReadRange(b.ctx, from, to-from)
		if err != nil {
			return nil, err
		}
		b.body, b.bodyNext, b.bodyEnd = body, from, to
	}
	for err == nil && b.bodyNext <= start {
		block, err = b.receiveBlock()
	}
	// Receive the rest of the window now, because the next read at another offset would discard it.
	for err == nil && b.body != nil && !isSequential && b.bodyEnd-start <= windowSize {
		_, err = b.receiveBlock()
	}
	return block, err
}

func (b *Buffered) rangeLeadsTo(start int64) bool {
	isNear := start-b.bodyNext <= windowSize || b.size <= MaxBuffered
	return b.body != nil && b.bodyNext <= start && start < b.bodyEnd && isNear
}

// plan chooses the range to request for a missing block.
func (b *Buffered) plan(start, readEnd int64, isSequential bool) (from, to int64) {
	switch {
	case b.size <= MaxBuffered && b.blocks.Len() == 0:
		return 0, b.size
	case isSequential:
		return start, b.size
	default:
		toBoundary := (windowSize - readEnd%windowSize) % windowSize
		return start - start%windowSize, readEnd + min(toBoundary, b.size-readEnd)
	}
}

// receiveBlock reads the next block of the open range. It first evicts old blocks, so that the stored blocks
// and the data in flight stay within MaxBuffered.
func (b *Buffered) receiveBlock() (block []byte, err error) {
	for int64(b.blocks.Len())*blockSize+min(b.bodyEnd-b.bodyNext, MaxInFlight+blockSize) > MaxBuffered {
		_, block, _ = b.blocks.RemoveOldest()
	}
	length := min(blockSize, b.bodyEnd-b.bodyNext)
	if int64(cap(block)) < length {
		block = make([]byte, length)
	}
	block = block[:length]
	if _, err := io.ReadFull(b.body, block); err == io.EOF { // callers would mistake io.EOF for the end of the blob
		return nil, io.ErrUnexpectedEOF
	} else if err != nil {
		return nil, err
	}
	b.blocks.Add(b.bodyNext, block)
	b.bodyNext += length
	if b.bodyNext == b.bodyEnd {
		b.endRange()
	}
	return block, nil
}

// Close ends the open range request and frees the memory.
func (b *Buffered) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.endRange()
	b.blocks.Purge()
	return nil
}

func (b *Buffered) endRange() {
	if b.body != nil {
		_ = b.body.Close()
		b.body = nil
	}
}
