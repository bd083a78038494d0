package fetch

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"runtime"
	"slices"
	"sync"
	"time"
)

// decodeSlots spreads decoding over the cores, and bounds the buffers in use.
var decodeSlots = make(chan struct{}, runtime.GOMAXPROCS(0))

var buffers = sync.Pool{New: func() any { return new([]byte) }}

func getBuffer(size int) *[]byte {
	buffer := buffers.Get().(*[]byte)
	*buffer = slices.Grow((*buffer)[:0], size)[:size]
	return buffer
}

// start fetches a run of chunks in one request, and then calls ended unless it
// is nil. The caller holds r.mu.
func (r *Reader) start(run []int, ended func()) {
	for _, i := range run {
		r.flights[i] = &flight{landed: make(chan struct{})}
	}
	transfer := func() {
		unread, err := r.stream(run)
		for _, i := range unread {
			r.land(i, nil, err)
		}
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

// stream hands each chunk to a decoder as soon as it has arrived. It returns
// the chunks that did not arrive.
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
	for unread = run; len(unread) > 0; {
		batch := unread[:r.batchLength(unread)]
		start := r.layout.Chunk(batch[0]).BlobOffset
		encoded := getBuffer(int(r.blobSpan(batch)))
		if _, err = buffered.Discard(int(start - position)); err == nil {
			_, err = io.ReadFull(buffered, *encoded)
		}
		if err != nil {
			return unread, fmt.Errorf("reading blob offset %d: %w", start, err)
		}
		position, unread = start+int64(len(*encoded)), unread[len(batch):]
		r.decodeBatch(batch, encoded)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ahead.measure(answered.Sub(asked), time.Since(answered), r.blobSpan(run))
	return nil, nil
}

// batchLength lets small neighbours share a goroutine, which costs more than they do.
func (r *Reader) batchLength(run []int) int {
	n := 1
	for n < len(run) && r.blobSpan(run[:n+1]) <= minWindow {
		n++
	}
	return n
}

// decodeBatch waits for a core, unless a read waits for the batch.
func (r *Reader) decodeBatch(batch []int, encoded *[]byte) {
	r.mu.Lock()
	urgent := slices.ContainsFunc(batch, func(i int) bool { return r.flights[i].wanted })
	r.mu.Unlock()
	if !urgent {
		decodeSlots <- struct{}{}
	}
	r.transfers.Go(func() {
		defer buffers.Put(encoded)
		var damaged []int
		for _, i := range batch {
			chunk := r.layout.Chunk(i)
			if r.decode(i, (*encoded)[chunk.BlobOffset-r.layout.Chunk(batch[0]).BlobOffset:][:chunk.BlobLength]) != nil {
				damaged = append(damaged, i)
			}
		}
		if !urgent {
			<-decodeSlots
		}
		for _, i := range damaged {
			r.refetch(i, (*encoded)[:r.layout.Chunk(i).BlobLength])
		}
	})
}

// decode lands chunk i if encoded is sound.
func (r *Reader) decode(i int, encoded []byte) error {
	scratch := getBuffer(0)
	defer buffers.Put(scratch)
	data, err := r.layout.Decode(i, encoded, *scratch)
	if err != nil {
		return err
	}
	if cap(data) > cap(*scratch) {
		*scratch = make([]byte, cap(data)) // large enough next time
	}
	r.cache.put(r.layout.Chunk(i).SHA256, data)
	r.land(i, data, nil)
	return nil
}

// refetch asks once more for a chunk that failed its check, in case it was
// damaged on the way.
func (r *Reader) refetch(i int, encoded []byte) {
	_, err := ReaderAt(r.ctx, r.source).ReadAt(encoded, r.layout.Chunk(i).BlobOffset)
	if err == nil {
		err = r.decode(i, encoded)
	}
	if err != nil {
		r.land(i, nil, err)
	}
}

// land ends a flight. Those who wait get the bytes directly, so that reads go
// on when the cache cannot be written.
func (r *Reader) land(i int, data []byte, err error) {
	r.mu.Lock()
	f := r.flights[i]
	delete(r.flights, i)
	wanted := f.wanted
	r.mu.Unlock()
	if wanted {
		f.data, f.err = bytes.Clone(data), err
	}
	close(f.landed)
}
