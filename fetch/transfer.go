package fetch

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"sync/atomic"
	"time"

	"github.com/lazylayer/lazylayer/internal/ranges"
)

// batchSize is how much of a response is stored at a time.
const batchSize = 128 << 10

// flight tracks a chunk that is being downloaded. Most chunks have no waiting reader, and those share one
// flight per request.
type flight struct {
	priority *ranges.Priority // the request's priority; nil if the request is urgent

	requested int64         // the request's size in bytes, if a background read of this chunk started it
	finished  chan struct{} // nil until a reader waits for the chunk
	encoded   []byte
	err       error
}

func (f *flight) wait(ctx context.Context) ([]byte, error) {
	select {
	case <-f.finished:
		return f.encoded, f.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// makeUrgent raises the request's priority, so that the request does not queue behind speculative requests.
func (f *flight) makeUrgent() {
	if f.priority != nil {
		f.priority.Raise()
	}
}

// watch returns a flight that the caller can wait on for chunk i, or nil if the chunk is not being downloaded.
// The caller holds r.mu.
func (r *Reader) watch(i int) *flight {
	if f := r.flights[i]; f != nil && f.finished == nil {
		r.flights[i] = &flight{priority: f.priority, finished: make(chan struct{})}
	}
	return r.flights[i]
}

// start begins fetching the wanted chunks, in one or more requests. If isDemand is set, the first request is
// urgent; the others never are. When all requests have ended, start calls ended unless it is nil. The caller
// holds r.mu.
func (r *Reader) start(wanted []int, isDemand bool, ended func()) {
	runs := r.requestsFor(wanted)
	var left atomic.Int32
	left.Store(int32(len(runs)))
	for n, run := range runs {
		shared := &flight{}
		if n > 0 || !isDemand {
			shared.priority = ranges.NewPriority()
		}
		for _, i := range run {
			r.flights[i] = shared
		}
		transfer := func() {
			unread, err := r.stream(ranges.WithPriority(r.ctx, shared.priority), run)
			r.finish(unread, nil, err)
			if left.Add(-1) == 0 && ended != nil {
				ended()
			}
		}
		if r.ctx.Err() != nil {
			go transfer() // not tracked, because Close is already waiting; the transfer only fails the flights
		} else {
			r.transfers.Go(transfer)
		}
	}
}

// requestsFor groups the wanted chunks into contiguous runs, one per request, so that no byte has to be fetched
// twice. A run includes the chunks between wanted chunks. It ends where one of those has already been fetched
// or is being downloaded.
func (r *Reader) requestsFor(wanted []int) [][]int {
	runs := [][]int{{wanted[0]}}
	for n, i := range wanted[1:] {
		run, next := &runs[len(runs)-1], wanted[n]+1
		for next < i && r.flights[next] == nil && (!r.chunks[next].hasArrived || r.missing(next)) {
			next++
		}
		if next < i || !r.near(wanted[n], i) {
			runs = append(runs, []int{i})
			continue
		}
		for between := wanted[n] + 1; between <= i; between++ {
			*run = append(*run, between)
		}
	}
	return runs
}

// startOf returns the offset at which the request for a run begins. The request includes a short gap before the
// first chunk, because that gap would otherwise need its own request when the rest of the blob is downloaded.
func (r *Reader) startOf(run []int) int64 {
	const maxLead = 16 << 10
	offset := r.layout.Chunk(run[0]).BlobOffset
	if before := r.endOfChunkBefore(run[0]); offset-before <= maxLead {
		return before
	}
	return offset
}

// stream requests a run of chunks and stores them as they arrive. It returns the chunks that did not arrive.
func (r *Reader) stream(ctx context.Context, run []int) (unread []int, err error) {
	if err := context.Cause(ctx); err != nil {
		return run, err
	}
	position, asked := r.startOf(run), time.Now()
	body, err := r.source.ReadRange(ctx, position, r.layout.Chunk(run[len(run)-1]).blobEnd()-position)
	if err != nil {
		return run, err
	}
	defer body.Close()
	buffered := bufio.NewReaderSize(body, 16<<10)
	if _, err := buffered.Peek(1); err != nil {
		return run, fmt.Errorf("reading blob offset %d: %w", position, err)
	}
	answered := time.Now()
	for unread = run; len(unread) > 0; {
		batch := r.nextBatch(unread)
		if err := r.receive(buffered, position, batch); err != nil {
			return unread, err
		}
		position, unread = r.layout.Chunk(batch[len(batch)-1]).blobEnd(), unread[len(batch):]
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ahead.measure(answered.Sub(asked), time.Since(answered), r.blobSpan(run))
	return nil, nil
}

// receive reads a batch of chunks from body and stores them, followed by the record of the gaps between them.
func (r *Reader) receive(body io.Reader, position int64, batch []int) error {
	size := int(r.layout.Chunk(batch[len(batch)-1]).blobEnd() - position)
	buffer := r.cache.buffer(size + gapsHeaderSize)
	defer r.cache.buffers.Put(buffer)
	chunkBytes := r.blobBytes(batch)
	encoded, record := (*buffer)[:chunkBytes], (*buffer)[chunkBytes:]
	gaps, chunks := record[gapsHeaderSize:], make([]Chunk, 0, len(batch)+1)
	header := gapsHeader{Chunks: uint32(len(batch)), Lead: uint32(r.layout.Chunk(batch[0]).BlobOffset - position)}
	for _, i := range batch {
		chunk := r.layout.Chunk(i)
		gap := chunk.BlobOffset - position
		for _, part := range [...][]byte{gaps[:gap], encoded[:chunk.BlobLength]} {
			if _, err := io.ReadFull(body, part); err != nil {
				return fmt.Errorf("reading blob offset %d: %w", chunk.BlobOffset, err)
			}
			header.Checksum = crc32.Update(header.Checksum, castagnoli, part)
		}
		chunks, gaps, encoded, position = append(chunks, chunk), gaps[gap:], encoded[chunk.BlobLength:], chunk.blobEnd()
	}
	_, _ = binary.Encode(record, binary.LittleEndian, header) // cannot fail: record has room for the header
	r.cache.put(append(chunks, Chunk{BlobLength: int64(len(record)), SHA256: r.gapsKey(batch[0])}), *buffer)
	r.finish(batch, *buffer, nil)
	return nil
}

// nextBatch returns the chunks of run to store next. A batch ends early at a chunk that a reader is waiting for.
func (r *Reader) nextBatch(run []int) []int {
	r.mu.Lock()
	defer r.mu.Unlock()
	n := 1
	for n < len(run) && r.flights[run[n-1]].finished == nil && r.blobSpan(run[:n+1]) <= batchSize {
		n++
	}
	return run[:n]
}

// finish ends the flights of run. encoded is the concatenation of the chunks' bytes. Waiting readers get the
// bytes directly, so that reads still work when the cache cannot be written.
func (r *Reader) finish(run []int, encoded []byte, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, i := range run {
		length := min(int(r.layout.Chunk(i).BlobLength), len(encoded))
		if f := r.flights[i]; f.finished != nil {
			f.encoded, f.err = bytes.Clone(encoded[:length]), err
			close(f.finished)
		}
		delete(r.flights, i)
		r.chunks[i].hasArrived = err == nil
		encoded = encoded[length:]
	}
}
