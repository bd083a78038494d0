package fetch

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"
)

// batchSize is how much of a response is stored at a time.
const batchSize = 128 << 10

var buffers = sync.Pool{New: func() any { return new([]byte) }}

func getBuffer(size int) *[]byte {
	buffer := buffers.Get().(*[]byte)
	*buffer = slices.Grow((*buffer)[:0], size)[:size]
	return buffer
}

// flight is a chunk on its way.
type flight struct {
	requested int64 // bytes, if a background reader made the request for this chunk
	landed    chan struct{}
	encoded   []byte
	err       error
}

// unwatched stands for the flight of a chunk that nobody waits for, as most are.
var unwatched = &flight{}

func (f *flight) wait(ctx context.Context) ([]byte, error) {
	select {
	case <-f.landed:
		return f.encoded, f.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// watch returns the flight of chunk i, or nil. The caller holds r.mu.
func (r *Reader) watch(i int) *flight {
	if r.flights[i] == unwatched {
		r.flights[i] = &flight{landed: make(chan struct{})}
	}
	return r.flights[i]
}

// start fetches a run of chunks in one request, and then calls ended unless it
// is nil. The caller holds r.mu.
func (r *Reader) start(run []int, ended func()) {
	for _, i := range run {
		r.flights[i] = unwatched
	}
	transfer := func() {
		unread, err := r.stream(run)
		r.land(unread, nil, err)
		if ended != nil {
			ended()
		}
	}
	if r.ctx.Err() != nil {
		go transfer() // it only fails the flights, and Close is already waiting
		return
	}
	r.transfers.Go(transfer)
}

// stream stores chunks as they arrive. It returns those that did not.
func (r *Reader) stream(run []int) (unread []int, err error) {
	if err := context.Cause(r.ctx); err != nil {
		return run, err
	}
	position, asked := r.layout.Chunk(run[0]).BlobOffset, time.Now()
	body, err := r.source.ReadRange(r.ctx, position, r.blobSpan(run))
	if err != nil {
		return run, err
	}
	defer body.Close()
	buffered := bufio.NewReaderSize(body, 16<<10)
	if _, err := buffered.Peek(1); err != nil {
		return run, fmt.Errorf("reading blob offset %d: %w", position, err)
	}
	answered := time.Now()
	buffer := getBuffer(0)
	defer buffers.Put(buffer)
	for unread = run; len(unread) > 0; {
		batch := r.nextBatch(unread)
		chunks, encoded := make([]Chunk, len(batch)), slices.Grow((*buffer)[:0], int(r.blobBytes(batch)))
		for n, i := range batch {
			chunk := r.layout.Chunk(i)
			end := len(encoded) + int(chunk.BlobLength)
			if _, err = buffered.Discard(int(chunk.BlobOffset - position)); err == nil {
				_, err = io.ReadFull(buffered, encoded[len(encoded):end])
			}
			if err != nil {
				return unread, fmt.Errorf("reading blob offset %d: %w", chunk.BlobOffset, err)
			}
			chunks[n], encoded, position = chunk, encoded[:end], chunk.blobEnd()
		}
		r.cache.put(chunks, encoded)
		r.land(batch, encoded, nil)
		*buffer, unread = encoded, unread[len(batch):]
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ahead.measure(answered.Sub(asked), time.Since(answered), r.blobSpan(run))
	return nil, nil
}

// nextBatch ends early at a chunk that someone waits for.
func (r *Reader) nextBatch(run []int) []int {
	r.mu.Lock()
	defer r.mu.Unlock()
	n := 1
	for n < len(run) && r.flights[run[n-1]] == unwatched && r.blobSpan(run[:n+1]) <= batchSize {
		n++
	}
	return run[:n]
}

// land ends flights, whose bytes follow each other in encoded. Those who wait
// get them directly, so that reads go on when the cache cannot be written.
func (r *Reader) land(run []int, encoded []byte, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, i := range run {
		length := min(int(r.layout.Chunk(i).BlobLength), len(encoded))
		if f := r.flights[i]; f != unwatched {
			f.encoded, f.err = bytes.Clone(encoded[:length]), err
			close(f.landed)
		}
		delete(r.flights, i)
		encoded = encoded[length:]
	}
}
