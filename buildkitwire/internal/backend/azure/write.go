package azure

import (
	"context"
	"encoding/base64"
	"encoding/binary"
	"io"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	azblob "github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blob"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blockblob"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

const (
	// minBlockSize is how much must be uploaded again after a connection breaks. Blocks are read from disk as they
	// are sent, so their size costs no memory.
	minBlockSize = 8 << 20
	// parallelBlocks limits the parallel uploads across all blobs of a [Writer]. A single connection gets only part
	// of the available bandwidth.
	parallelBlocks = 16
)

// Writer uploads blobs. It is safe for concurrent use.
type Writer struct {
	retry ranges.Retry
	turns *semaphore.Weighted
}

// NewWriter returns a Writer that retries each request separately.
func NewWriter(retry ranges.Retry) Writer {
	return Writer{retry, semaphore.NewWeighted(parallelBlocks)}
}

// Put replaces a blob in a single request, so that if two writers race, the blob holds the whole content of one.
// Unless over is nil, the blob must have that ETag, or be missing if it is empty.
func (w Writer) Put(ctx context.Context, blob Blob, content *io.SectionReader, over *string) (etag string, _ error) {
	var condition azblob.ModifiedAccessConditions
	if over != nil && *over == "" {
		condition.IfNoneMatch = new(azcore.ETagAny)
	} else if over != nil {
		condition.IfMatch = new(azcore.ETag(*over))
	}
	options := &blockblob.UploadOptions{AccessConditions: &azblob.AccessConditions{ModifiedAccessConditions: &condition}}
	err := w.send(ctx, content, func(ctx context.Context, body io.ReadSeekCloser) error {
		written, err := blob.Client.Upload(ctx, body, options)
		if written.ETag != nil {
			etag = string(*written.ETag)
		}
		return err
	})
	return etag, err
}

// Write uploads a blob as parallel blocks. Any concurrent writer of the same blob must write the same bytes.
func (w Writer) Write(ctx context.Context, blob Blob, content *io.SectionReader) error {
	size := content.Size()
	if size <= minBlockSize {
		_, err := w.Put(ctx, blob, content, nil)
		return err
	}
	blockSize := max(minBlockSize, size/blockblob.MaxBlocks+1)
	stage := func(ctx context.Context, part backend.Part) (string, error) {
		id, block := blockID(part.Number), io.NewSectionReader(content, part.Offset, part.Length)
		return id, w.send(ctx, block, func(ctx context.Context, body io.ReadSeekCloser) error {
			_, err := blob.Client.StageBlock(ctx, id, body, nil)
			return err
		})
	}
	ids, err := backend.InParts(ctx, size, blockSize, parallelBlocks, stage)
	if err != nil {
		return err
	}
	return w.retry.Do(ctx, func(ctx context.Context, _ func()) error {
		_, err := blob.Client.CommitBlockList(ctx, ids, nil)
		return Explain(err, false)
	})
}

func (w Writer) send(ctx context.Context, content *io.SectionReader, put func(context.Context, io.ReadSeekCloser) error) error {
	if err := w.turns.Acquire(ctx, 1); err != nil {
		return err
	}
	defer w.turns.Release(1)
	return w.retry.Do(ctx, func(ctx context.Context, moved func()) error {
		return Explain(put(ctx, backend.Body(content, moved)), false)
	})
}

// blockID returns the ID of a block. All block IDs of a blob must have the same length, and stock may be uploading
// the same blob, so the length matches the SDK's own IDs. Every writer uses the same IDs, so that no writer discards
// another's blocks.
func blockID(number int) string {
	const size, numberOffset = 64, 16
	id := make([]byte, size)
	binary.BigEndian.PutUint32(id[numberOffset:], uint32(number))
	return base64.StdEncoding.EncodeToString(id)
}
