package blobs

// This file reads large parts of a blob without fetching again the parts that are already on this machine.

import (
	"bytes"
	"context"
	"errors"
	"io"
	"sync"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/layer"
)

// Short gaps between the parts on this machine are fetched ahead. Otherwise each gap would cost a round trip.
const (
	maxShortGap = 2 << 20
	gapsAhead   = 6
)

// Chunks is the FUSE server's chunk cache.
type Chunks interface {
	// HeldParts lists, in order, the parts of a layer's blob that the chunk cache holds.
	HeldParts(context.Context, layer.Layer) []layer.Part
	ReadHeld(context.Context, layer.Layer, layer.Part) (io.ReadCloser, error)
}

// piece is a part of the range that is being read.
type piece struct {
	layer.Part
	// held reads the piece from this machine. It is nil for a gap, which has to be downloaded.
	held sourceFunc
	// fetched is set for a gap that is being fetched ahead.
	fetched func() (io.ReadCloser, error)
}

// heldOr reads the parts that are on this machine from there, and the gaps between them from next.
func (r *Reader) heldOr(desc ocispec.Descriptor, next fetch.Source) sourceFunc {
	return func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
		pieces := cover(layer.Part{Offset: offset, Length: length}, r.heldPieces(ctx, desc))
		if len(pieces) == 1 && pieces[0].held == nil {
			return next.ReadRange(ctx, offset, length)
		}
		ctx, cancel := context.WithCancel(ctx)
		return &piecesBody{gaps: next, ctx: ctx, cancel: cancel, pieces: pieces}, nil
	}
}

func (r *Reader) heldPieces(ctx context.Context, desc ocispec.Descriptor) (pieces []piece) {
	if e := r.entry(desc.Digest); r.chunks != nil && e.HasIndex() {
		l := e.Lazy()
		for _, part := range r.chunks.HeldParts(ctx, l) {
			read := func(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
				body, err := r.chunks.ReadHeld(ctx, l, part)
				if err != nil {
					return nil, err
				}
				_, _ = io.CopyN(io.Discard, body, offset-part.Offset) // after an error, the next read fails too
				return readCloser{io.LimitReader(body, length), body.Close}, nil
			}
			pieces = append(pieces, piece{Part: part, held: read})
		}
	}
	return pieces
}

// cover returns pieces that cover the wanted range exactly. It trims the held pieces to the range and to each
// other, and adds the gaps between them.
func cover(wanted layer.Part, held []piece) (pieces []piece) {
	position := wanted.Offset
	add := func(end int64, source sourceFunc) {
		end = min(end, wanted.End())
		if end > position {
			pieces = append(pieces, piece{Part: layer.Part{Offset: position, Length: end - position}, held: source})
			position = end
		}
	}
	for _, p := range held {
		add(p.Offset, nil)
		add(p.End(), p.held)
	}
	add(wanted.End(), nil)
	return pieces
}

// piecesBody reads pieces one after another. If a held piece turns out to be missing, it downloads the rest of
// that piece.
type piecesBody struct {
	gaps   fetch.Source
	ctx    context.Context
	cancel context.CancelFunc

	pieces  []piece       // the pieces not yet read
	current io.ReadCloser // the open body of pieces[0]
	// seen is how many pieces have been considered for fetching ahead, and ahead is how many of them are being fetched.
	seen, ahead int
}

func (b *piecesBody) Read(dest []byte) (n int, err error) {
	for n == 0 && len(dest) > 0 {
		if len(b.pieces) == 0 {
			return 0, io.EOF
		}
		p := &b.pieces[0]
		if b.current == nil {
			b.current, err = b.open(*p)
		}
		if err == nil {
			n, err = b.current.Read(dest[:min(int64(len(dest)), p.Length)])
		}
		p.Offset, p.Length = p.Offset+int64(n), p.Length-int64(n)
		switch {
		case p.Length == 0:
			if p.fetched != nil {
				b.ahead--
			}
			b.pieces, b.seen = b.pieces[1:], b.seen-1
			*p = piece{} // frees the bytes that were fetched ahead
		case err == nil:
			continue
		case p.held != nil:
			p.held = nil
		case errors.Is(err, io.EOF):
			return n, io.ErrUnexpectedEOF
		default:
			return n, err
		}
		b.closeCurrent()
		err = nil
	}
	return n, nil
}

func (b *piecesBody) open(first piece) (io.ReadCloser, error) {
	for ; b.seen < len(b.pieces) && b.ahead < gapsAhead; b.seen++ {
		if gap := &b.pieces[b.seen]; b.seen > 0 && gap.held == nil && gap.Length <= maxShortGap {
			gap.fetched, b.ahead = b.fetchAhead(gap.Part), b.ahead+1
		}
	}
	switch {
	case first.held != nil:
		return first.held(b.ctx, first.Offset, first.Length)
	case first.fetched != nil:
		return first.fetched()
	default:
		return b.gaps.ReadRange(b.ctx, first.Offset, first.Length)
	}
}

// fetchAhead downloads a gap into memory, so that the request does not hold a registry slot until the gap is read.
func (b *piecesBody) fetchAhead(gap layer.Part) func() (io.ReadCloser, error) {
	fetched := sync.OnceValues(func() (io.ReadCloser, error) {
		buffer := bytes.NewBuffer(make([]byte, 0, gap.Length))
		if err := copyRange(b.ctx, buffer, b.gaps, gap.Offset, gap.Length); err != nil {
			return nil, err
		}
		return io.NopCloser(buffer), nil
	})
	go func() { _, _ = fetched() }() // the later call of fetched gets the result
	return fetched
}

func (b *piecesBody) closeCurrent() {
	if b.current != nil {
		_ = b.current.Close()
		b.current = nil
	}
}

func (b *piecesBody) Close() error {
	b.cancel()
	b.closeCurrent()
	return nil
}
