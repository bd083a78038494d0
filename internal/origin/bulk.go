package origin

// Reading much of a blob, without fetching again what has arrived before.

import (
	"bytes"
	"context"
	"io"

	"github.com/lazylayer/lazylayer/internal/layer"
)

// Short gaps between the parts that are here are fetched ahead, or each would cost a round trip.
const (
	maxShortGap = 2 << 20
	gapsAhead   = 6
)

// Chunks is the FUSE server's chunk cache.
type Chunks interface {
	// HeldParts lists, in order, what it has of a layer's blob.
	HeldParts(context.Context, layer.Layer) []layer.Part
	ReadHeld(context.Context, layer.Layer, layer.Part) (io.ReadCloser, error)
}

// piece is a part of the range that is being read.
type piece struct {
	layer.Part
	// held reads from this machine. It is nil for a gap.
	held sourceFunc
}

// bulk is plain, but for the chunks and the index that are here. Its caller must verify the blob's digest.
func (r read) bulk(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	if body, ok := r.local(ctx, offset, length); ok {
		return body, nil
	}
	pieces := cover(layer.Part{Offset: offset, Length: length}, r.heldPieces(ctx))
	if len(pieces) == 1 && pieces[0].held == nil {
		return r.plain(ctx, offset, length)
	}
	ctx, cancel := context.WithCancel(ctx)
	body, output := io.Pipe()
	go func() { output.CloseWithError(r.writePieces(ctx, output, pieces)) }()
	return readCloser{body, func() error {
		cancel()
		return body.Close()
	}}, nil
}

func (r read) heldPieces(ctx context.Context) (pieces []piece) {
	c := r.catalog
	e, _ := c.view(r.desc.Digest)
	c.mu.Lock()
	chunks := c.chunks
	c.mu.Unlock()
	if l := e.description.Lazy(); chunks != nil && e.description.HasIndex() {
		for _, part := range chunks.HeldParts(ctx, l) {
			pieces = append(pieces, piece{part, func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
				body, err := chunks.ReadHeld(ctx, l, part)
				if err != nil {
					return nil, err
				}
				_, _ = io.CopyN(io.Discard, body, offset-part.Offset) // the next read fails too
				return readCloser{io.LimitReader(body, length), body.Close}, nil
			}})
		}
	}
	if tail, ok := c.tails.pieceOf(r.desc); ok {
		pieces = append(pieces, tail)
	}
	return pieces
}

// cover cuts the held pieces to the wanted range and to each other, and adds the gaps between them.
func cover(wanted layer.Part, held []piece) (pieces []piece) {
	position := wanted.Offset
	add := func(end int64, source sourceFunc) {
		if end = min(end, wanted.End()); end > position {
			pieces, position = append(pieces, piece{layer.Part{Offset: position, Length: end - position}, source}), end
		}
	}
	for _, p := range held {
		add(p.Offset, nil)
		add(p.End(), p.held)
	}
	add(wanted.End(), nil)
	return pieces
}

func (r read) writePieces(ctx context.Context, dest io.Writer, pieces []piece) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	writes := make([]func() error, len(pieces))
	next, ahead := 0, 0
	for i, p := range pieces {
		for ; next < len(pieces) && ahead < gapsAhead; next++ {
			if gap := pieces[next]; gap.held == nil && gap.Length <= maxShortGap {
				writes[next], ahead = r.fetchAhead(ctx, dest, gap.Part), ahead+1
			}
		}
		var err error
		if writes[i] != nil {
			err, writes[i], ahead = writes[i](), nil, ahead-1
		} else {
			err = r.writePiece(ctx, dest, p)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// fetchAhead reads a gap into memory, so that it does not hold one of the registry's slots until its turn.
func (r read) fetchAhead(ctx context.Context, dest io.Writer, gap layer.Part) (write func() error) {
	buffer, done := bytes.NewBuffer(make([]byte, 0, gap.Length)), make(chan error, 1)
	go func() { done <- copyRange(ctx, buffer, sourceFunc(r.plain), gap.Offset, gap.Length) }()
	return func() error {
		err := <-done
		if err == nil {
			_, err = buffer.WriteTo(dest)
		}
		return err
	}
}

// writePiece fetches whatever this machine turns out to lack.
func (r read) writePiece(ctx context.Context, dest io.Writer, p piece) error {
	written := &countingWriter{Writer: dest}
	if p.held != nil {
		_ = copyRange(ctx, written, p.held, p.Offset, p.Length)
	}
	if written.err != nil {
		return written.err
	}
	return copyRange(ctx, dest, sourceFunc(r.plain), p.Offset+written.count, p.Length-written.count)
}

type countingWriter struct {
	io.Writer
	count int64
	err   error
}

func (w *countingWriter) Write(p []byte) (n int, _ error) {
	n, w.err = w.Writer.Write(p)
	w.count += int64(n)
	return n, w.err
}
