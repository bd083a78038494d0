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
)

// decodeSlots spreads decoding over the cores, and bounds the buffers in use.
var decodeSlots = make(chan struct{}, runtime.GOMAXPROCS(0))

var buffers = sync.Pool{New: func() any { return new([]byte) }}

func getBuffer(size int) *[]byte {
	buffer := buffers.Get().(*[]byte)
	*buffer = slices.Grow((*buffer)[:0], size)[:size]
	return buffer
}

// start fetches a run of chunks in one request. The caller holds r.mu.
func (r *Reader) start(run []int) {
	for _, i := range run {
		r.flights[i] = &flight{landed: make(chan struct{})}
		r.ahead.fetched += r.layout.Chunk(i).BlobLength
	}
	r.ahead.requests++
	transfer := func() {
		unread, err := r.stream(run)
		for _, i := range unread {
			r.land(i, nil, err)
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		r.ahead.requests--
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
	position := r.layout.Chunk(run[0]).BlobOffset
	body, err := r.source.ReadRange(r.ctx, position, r.layout.Chunk(run[len(run)-1]).blobEnd()-position)
	if err != nil {
		return run, err
	}
	defer body.Close()
	buffered := bufio.NewReaderSize(body, 16<<10)
	for n, i := range run {
		chunk := r.layout.Chunk(i)
		encoded := getBuffer(int(chunk.BlobLength))
		if _, err = buffered.Discard(int(chunk.BlobOffset - position)); err == nil {
			_, err = io.ReadFull(buffered, *encoded)
		}
		if err != nil {
			return run[n:], fmt.Errorf("reading blob offset %d: %w", chunk.BlobOffset, err)
		}
		position = chunk.blobEnd()
		decodeSlots <- struct{}{}
		r.transfers.Go(func() {
			defer buffers.Put(encoded)
			err := r.decode(i, *encoded)
			<-decodeSlots
			if err != nil {
				r.refetch(i, *encoded)
			}
		})
	}
	return nil, nil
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
