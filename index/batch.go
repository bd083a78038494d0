package index

import (
	"archive/tar"
	"crypto/sha256"
	"runtime"
	"sync"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
)

const (
	// chunkSize trades the compression ratio against the cost of a small read.
	chunkSize = 256 << 10
	// batchSize is how much of the tar one core compresses at a time.
	batchSize = 1 << 20
)

// batch is a run of whole frames on its way through the writer.
type batch struct {
	tar     []byte
	frames  []frame
	entries []scannedEntry // those whose last byte is in this batch or before

	blob       []byte
	compressed chan struct{}
	slots      chan struct{} // where the slot that this batch holds came from
}

type frame struct {
	tarEnd int   // in batch.tar
	chunk  Chunk // Size is zero in a frame without file content
}

type scannedEntry struct {
	header     *tar.Header
	chunks     int
	fileDigest digest.Digest // of a split file
}

var batchPool = sync.Pool{New: func() any {
	return &batch{tar: make([]byte, 0, batchSize+chunkSize+maxFrameTail)}
}}

func newBatch() *batch {
	b := batchPool.Get().(*batch)
	*b = batch{tar: b.tar[:0], frames: b.frames[:0], blob: b.blob[:0], compressed: make(chan struct{})}
	return b
}

// compress encodes each frame on its own, so that the result cannot depend on
// how the work was spread. Offsets are left relative to b.blob.
func (b *batch) compress(encoder *zstd.Encoder) {
	defer close(b.compressed)
	tarStart := 0
	for i := range b.frames {
		chunk, content := &b.frames[i].chunk, b.tar[tarStart:b.frames[i].tarEnd]
		tarStart = b.frames[i].tarEnd
		chunk.BlobOffset = int64(len(b.blob))
		b.blob = encoder.EncodeAll(content, b.blob)
		chunk.BlobLength = int32(int64(len(b.blob)) - chunk.BlobOffset)
		chunk.SHA256 = sha256.Sum256(content[:chunk.Size])
	}
}

// sharedSlots bounds the batches in flight over all writers, since an export
// converts every layer at once. Each writer has one more slot of its own, so
// that a stalled writer cannot stop the others.
var sharedSlots = make(chan struct{}, 2*runtime.GOMAXPROCS(0))

var (
	encodersMu sync.Mutex
	encoders   = map[zstd.EncoderLevel]*zstd.Encoder{}
)

// frameEncoder returns the process's encoder for a level. It runs one
// EncodeAll per core.
func frameEncoder(level zstd.EncoderLevel) (*zstd.Encoder, error) {
	encodersMu.Lock()
	defer encodersMu.Unlock()
	if encoder := encoders[level]; encoder != nil {
		return encoder, nil
	}
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(level), zstd.WithEncoderCRC(false),
		zstd.WithWindowSize(2*chunkSize), zstd.WithZeroFrames(true), zstd.WithAllLitEntropyCompression(true))
	if err == nil {
		encoders[level] = encoder
	}
	return encoder, err
}
