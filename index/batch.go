package index

import (
	"archive/tar"
	"bufio"
	"context"
	"crypto/sha256"
	"io"
	"runtime"
	"slices"
	"sync"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/errgroup"
)

const (
	// ChunkSize is the size of the chunks into which [Write] cuts files. It trades the
	// compression ratio against the cost of a small read.
	ChunkSize = 256 << 10
	// batchSize is how much of the tar one core compresses at a time.
	batchSize = 512 << 10
)

// batch is a group of whole frames that are compressed and written together.
type batch struct {
	tar     []byte
	frames  []frame
	entries []scannedEntry // the entries whose last byte is in this batch or an earlier one

	blob       []byte
	compressed chan struct{}
	slots      chan struct{} // the semaphore that this batch took its slot from
}

type frame struct {
	tarStart, tarEnd int   // in batch.tar
	chunk            Chunk // Size is zero if the frame holds no chunk
}

type scannedEntry struct {
	header     *tar.Header
	chunks     int
	fileDigest digest.Digest // set only for a file of several chunks
}

var batchPool = sync.Pool{New: func() any {
	return &batch{tar: make([]byte, 0, batchSize+ownFrameSize)}
}}

func newBatch() *batch {
	b := batchPool.Get().(*batch)
	*b = batch{tar: b.tar[:0], frames: b.frames[:0], blob: b.blob[:0], compressed: make(chan struct{})}
	return b
}

// compress encodes each frame on its own, so that the output does not depend on how the work was divided among
// cores. The chunks' offsets are left relative to b.blob.
func (b *batch) compress(encoder *zstd.Encoder) {
	for i := range b.frames {
		f := &b.frames[i]
		f.chunk.SHA256 = sha256.Sum256(b.tar[f.tarStart:][:f.chunk.Size])
		f.chunk.BlobOffset = int64(len(b.blob))
		b.blob = encoder.EncodeAll(b.tar[f.tarStart:f.tarEnd], b.blob)
		f.chunk.BlobLength = int32(int64(len(b.blob)) - f.chunk.BlobOffset)
	}
}

// batcher collects frames, and hands them on in batches.
type batcher struct {
	submit func(*batch) error
	batch  *batch
	// tarOffset is how many bytes all frames so far hold.
	tarOffset int64
}

func (s *batcher) startFrame(chunk Chunk) error {
	if len(s.batch.tar) >= batchSize {
		if err := s.submit(s.batch); err != nil {
			return err
		}
		s.batch = newBatch()
	}
	s.batch.frames = append(s.batch.frames, frame{len(s.batch.tar), len(s.batch.tar), chunk})
	return nil
}

// extendFrame adds n bytes to the last frame and returns them for the caller to fill.
func (s *batcher) extendFrame(n int) []byte {
	b := s.batch
	start := len(b.tar)
	s.tarOffset += int64(n)
	b.tar = slices.Grow(b.tar, n)[:start+n]
	b.frames[len(b.frames)-1].tarEnd = len(b.tar)
	return b.tar[start:]
}

// readFrame starts a frame, fills it with its chunk from content, and returns those bytes.
func (s *batcher) readFrame(content io.Reader, chunk Chunk) ([]byte, error) {
	if err := s.startFrame(chunk); err != nil {
		return nil, err
	}
	piece := s.extendFrame(int(chunk.Size))
	_, err := io.ReadFull(content, piece)
	return piece, err
}

// sharedSlots limits the batches in progress across all writers, because an export converts every layer at
// once. Each writer also has one slot of its own, so that a stalled writer cannot block the others.
var sharedSlots = make(chan struct{}, 2*runtime.GOMAXPROCS(0))

// run has a layout cut a tar into this batcher's frames. It compresses the batches on all cores, and writes them in order.
func (s *batcher) run(tar io.Reader, l layout, encoder *zstd.Encoder, write func(*batch) error) error {
	group, failed := errgroup.WithContext(context.Background())
	ownSlot := make(chan struct{}, 1)
	inOrder := make(chan *batch, cap(sharedSlots)+cap(ownSlot))
	s.batch = newBatch()
	s.submit = func(b *batch) error {
		select {
		case ownSlot <- struct{}{}:
			b.slots = ownSlot
		case sharedSlots <- struct{}{}:
			b.slots = sharedSlots
		case <-failed.Done():
			return context.Cause(failed)
		}
		go func() {
			defer close(b.compressed)
			b.compress(encoder)
		}()
		inOrder <- b
		return nil
	}
	group.Go(func() error {
		defer close(inOrder)
		if err := scan(bufio.NewReaderSize(tar, 32<<10), l); err != nil {
			return err
		}
		if len(s.batch.frames) == 0 { // an empty input still has to be a zstd stream
			s.batch.frames = append(s.batch.frames, frame{})
		}
		return s.submit(s.batch)
	})
	group.Go(func() error {
		for b := range inOrder {
			<-b.compressed
			err := write(b)
			<-b.slots
			batchPool.Put(b)
			if err != nil {
				return err
			}
		}
		return nil
	})
	err := group.Wait()
	for b := range inOrder { // release the slots of batches left unwritten by a failure
		<-b.slots
	}
	return err
}
