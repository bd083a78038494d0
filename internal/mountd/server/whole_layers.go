package server

import (
	"archive/tar"
	"context"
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

// worthRebuilding is the share of a blob's chunks under which it is downloaded instead.
const worthRebuilding = 0.5

func (srv *server) fetchRemaining(ctx context.Context, l layer.Layer) (allHeld bool, err error) {
	chunks, err := srv.chunksOf(ctx, l)
	if err != nil || chunks.CachedShare() < worthRebuilding {
		return false, err
	}
	err = chunks.Complete(ctx, protocol.PaceBesideSteps)
	return chunks.CachedShare() == 1, err
}

func (srv *server) rebuildBlob(ctx context.Context, l layer.Layer) (io.ReadCloser, error) {
	chunks, err := srv.chunksOf(ctx, l)
	if err != nil {
		return nil, err
	}
	if chunks.CachedShare() < worthRebuilding {
		return nil, errors.New("most of its chunks are not here")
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

// chunksOf keeps the layer open for as long as ctx lives.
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
