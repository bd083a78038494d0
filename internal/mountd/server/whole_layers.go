package server

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/mountd/protocol"
)

func (srv *server) fetchRemaining(ctx context.Context, l layer.Layer) error {
	chunks, err := srv.chunksOf(ctx, l)
	if err != nil {
		return err
	}
	if l.Size() > srv.layers.cache.MaxBytes()/2 { // its chunks would evict each other, and be fetched again
		return nil
	}
	return chunks.Complete(ctx, protocol.PaceBesideSteps)
}

// heldParts lists the cached parts of a layer's blob. It must not open the layer, because opening could wait for the
// same download that is calling heldParts.
func (srv *server) heldParts(_ context.Context, l layer.Layer) (parts []layer.Part, _ error) {
	if opened := srv.layers.findLazy(l); opened != nil {
		for offset, length := range opened.Chunks().Held() {
			parts = append(parts, layer.Part{Offset: offset, Length: length})
		}
	}
	return parts, nil
}

func (srv *server) readHeld(_ context.Context, request protocol.HeldRequest, w io.Writer) error {
	opened := srv.layers.findLazy(request.Layer)
	if opened == nil {
		return fmt.Errorf("layer %s is not open", request.Layer.Blob)
	}
	return opened.Chunks().WriteHeld(w, request.Part.Offset, request.Part.Length)
}

func (srv *server) reopen(ctx context.Context, l layer.Layer) error {
	_, err := srv.chunksOf(ctx, l)
	return err
}

func (srv *server) checkIndex(ctx context.Context, l layer.Layer) error {
	chunks, err := srv.chunksOf(ctx, l)
	if err != nil {
		return err
	}
	blob, err := protocol.BlobSource{Daemon: srv.daemon, Blob: l.Blob}.ReadRange(ctx, 0, l.Size())
	if err != nil {
		return err
	}
	defer blob.Close()
	archive := index.Decompress(blob)
	defer archive.Close()
	switch err := chunks.Index.Check(archive); {
	case errors.Is(err, index.ErrCorrupt) || errors.Is(err, index.ErrUnsupported) || errors.Is(err, tar.ErrHeader):
		return layer.DisprovedError(l, err)
	case err != nil:
		return err
	}
	return chunks.Complete(ctx, 0)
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
