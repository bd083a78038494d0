package azure

import (
	"context"
	"encoding/base64"
	"encoding/binary"
	"io"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/blockblob"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/lazylayer/lazylayer/internal/ranges"
)

const (
	// A block is what a broken connection costs. Blocks are read from disk as they are sent, and take no memory.
	minBlockSize = 8 << 20
	// parallelBlocks is for all blobs of a [Writer]. One connection gets only a part of the link's speed.
	parallelBlocks = 16
)

// Writer uploads blobs. It is safe for concurrent use.
type Writer struct {
	retry ranges.Retry
	turns *semaphore.Weighted
}

// NewWriter retries each request by itself.
func NewWriter(retry ranges.Retry) Writer {
	return Writer{retry, semaphore.NewWeighted(parallelBlocks)}
}

// Put replaces a blob with one request, so that of two writers at the same time, one wins.
func (w Writer) Put(ctx context.Context, blob Blob, content *io.SectionReader) error {
	return w.send(ctx, content, func(ctx context.Context, body io.ReadSeekCloser) error {
		_, err := blob.Client.Upload(ctx, body, nil)
		return err
	})
}

// Write sends blocks in parallel. Whoever else writes the blob must write the same bytes.
func (w Writer) Write(ctx context.Context, blob Blob, content *io.SectionReader) error {
	size := content.Size()
	if size <= minBlockSize {
		return w.Put(ctx, blob, content)
	}
	blockSize := max(minBlockSize, size/blockblob.MaxBlocks+1)
	var ids []string
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(parallelBlocks)
	for offset := int64(0); offset < size && groupCtx.Err() == nil; offset += blockSize {
		id, block := blockID(len(ids)), io.NewSectionReader(content, offset, min(blockSize, size-offset))
		ids = append(ids, id)
		group.Go(func() error {
			return w.send(groupCtx, block, func(ctx context.Context, body io.ReadSeekCloser) error {
				_, err := blob.Client.StageBlock(ctx, id, body, nil)
				return err
			})
		})
	}
	if err := group.Wait(); err != nil {
		return err
	} else if ctx.Err() != nil { // the list would be too short
		return context.Cause(ctx)
	}
	return w.retry.Do(ctx, func(ctx context.Context, _ func()) error {
		_, err := blob.Client.CommitBlockList(ctx, ids, nil)
		return Explain(err, false)
	})
}

func (w Writer) send(ctx context.Context, content *io.SectionReader, request func(context.Context, io.ReadSeekCloser) error) error {
	if err := w.turns.Acquire(ctx, 1); err != nil {
		return err
	}
	defer w.turns.Release(1)
	return w.retry.Do(ctx, func(ctx context.Context, moved func()) error {
		section := io.NewSectionReader(content, 0, content.Size())
		return Explain(request(ctx, requestBody{watchedReader{section, moved}, section}), false)
	})
}

type requestBody struct {
	io.Reader
	io.Seeker
}

func (requestBody) Close() error { return nil }

// blockID is as long as those of the SDK's own uploads, since all of one blob must be, and stock may be at work on it.
// It is the same for each writer, so that neither discards the other's blocks.
func blockID(number int) string {
	const size, numberOffset = 64, 16
	id := make([]byte, size)
	binary.BigEndian.PutUint32(id[numberOffset:], uint32(number))
	return base64.StdEncoding.EncodeToString(id)
}
