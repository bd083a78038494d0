package server

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
	"github.com/lazylayer/lazylayer/internal/util/scratch"
)

func (srv *server) fetchRemaining(ctx context.Context, l layer.Layer) (none protocol.Nothing, err error) {
	chunks, err := srv.chunksOf(ctx, l)
	if err != nil {
		return none, err
	}
	if l.Size() > srv.layers.cache.MaxBytes()/2 { // its chunks would evict each other, and be fetched again
		return none, nil
	}
	return none, chunks.Complete(ctx, protocol.PaceBesideSteps)
}

// heldParts lists the cached parts of a layer's blob. It must not open the layer, because opening could wait for the
// same download that is calling heldParts.
func (srv *server) heldParts(_ context.Context, l layer.Layer) (parts []layer.Part, _ error) {
	if opened := srv.layers.find(l); opened != nil && l.IsLazy() {
		for offset, length := range opened.Chunks().Held() {
			parts = append(parts, layer.Part{Offset: offset, Length: length})
		}
	}
	return parts, nil
}

func (srv *server) readHeld(_ context.Context, request protocol.HeldRequest) (io.ReadCloser, error) {
	opened := srv.layers.find(request.Layer)
	if opened == nil || !request.Layer.IsLazy() {
		return nil, fmt.Errorf("layer %s is not open", request.Layer.Blob)
	}
	part, output := io.Pipe()
	go func() {
		output.CloseWithError(opened.Chunks().WriteHeld(output, request.Part.Offset, request.Part.Length))
	}()
	return part, nil
}

// sharedBytes returns how many bytes of a blob are in the chunk cache because other layers fetched them.
func sharedBytes(chunks *fs.Chunks) (shared int64) {
	for i, chunk := range chunks.Index.Chunks {
		if chunks.IsCached(i) {
			shared += int64(chunk.BlobLength)
		}
	}
	for _, length := range chunks.Held() {
		shared -= length
	}
	return shared
}

// rebuildBlob recreates a blob by compressing its chunks again, if that saves at least half of the download.
func (srv *server) rebuildBlob(ctx context.Context, l layer.Layer) (io.ReadCloser, error) {
	chunks, err := srv.chunksOf(ctx, l)
	if err != nil {
		return nil, err
	}
	if sharedBytes(chunks) < l.Size()/2 {
		return nil, errors.New("it shares too little with other layers")
	}
	file, err := scratch.File(srv.layers.stateDir)
	if err != nil {
		return nil, err
	}
	blob := fetch.ReaderAt(ctx, protocol.BlobSource{Daemon: srv.daemon, Blob: l.Blob})
	if err := chunks.Index.Rebuild(file, l.Blob, blob, func(i int) ([]byte, error) { return chunks.Peek(ctx, i) }); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func (srv *server) checkIndex(ctx context.Context, l layer.Layer) (none protocol.Nothing, err error) {
	chunks, err := srv.chunksOf(ctx, l)
	if err != nil {
		return none, err
	}
	blob, err := protocol.BlobSource{Daemon: srv.daemon, Blob: l.Blob}.ReadRange(ctx, 0, l.Size())
	if err != nil {
		return none, err
	}
	defer blob.Close()
	archive := index.Decompress(blob)
	defer archive.Close()
	switch err := chunks.Index.Check(archive); {
	case errors.Is(err, index.ErrCorrupt) || errors.Is(err, index.ErrUnsupported) || errors.Is(err, tar.ErrHeader):
		return none, layer.DisprovedError(l, err)
	case err != nil:
		return none, err
	}
	return none, chunks.Complete(ctx, 0)
}

// chunksOf opens a lazy layer and returns its chunks. The layer stays open until ctx ends.
func (srv *server) chunksOf(ctx context.Context, l layer.Layer) (*fs.Chunks, error) {
	if !l.IsLazy() {
		return nil, fmt.Errorf("layer %s has no index", l.Blob)
	}
	opened := srv.layers.layer(ctx, l)
	if err := opened.wait(ctx); err != nil {
		return nil, err
	}
	return opened.Chunks(), nil
}

// storedFrames writes, for each digest, a four-byte length followed by a frame of that length.
func (srv *server) storedFrames(_ context.Context, sums [][]byte) (io.ReadCloser, error) {
	var frames []io.Reader
	for _, sum := range sums {
		frame := srv.layers.cache.Encoded([sha256.Size]byte(sum))
		frames = append(frames, bytes.NewReader(binary.LittleEndian.AppendUint32(nil, uint32(len(frame)))), bytes.NewReader(frame))
	}
	return io.NopCloser(io.MultiReader(frames...)), nil
}
