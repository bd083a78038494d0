package mountserver

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/scratch"
)

// PaceBesideSteps is in bytes per second, and leaves them the link and the cores.
const PaceBesideSteps = 32 << 20

// worthRebuilding is the share of a blob's chunks under which it is downloaded instead.
const worthRebuilding = 0.5

// Complete slowly fetches the chunks that a lazy layer lacks, if it has most of them.
// It reports whether the cache holds them all.
func (c *Client) Complete(ctx context.Context, layer Layer) (allHeld bool, err error) {
	return ask(ctx, c, methodComplete, layer)
}

func (c *child) complete(ctx context.Context, layer Layer) (allHeld bool, err error) {
	chunks, err := c.chunksOf(ctx, layer)
	if err != nil || chunks.CachedShare() < worthRebuilding {
		return false, err
	}
	err = chunks.Complete(ctx, PaceBesideSteps)
	return chunks.CachedShare() == 1, err
}

// Rebuild returns a lazy layer's blob, made from its chunks. It refuses if most of
// them would have to be fetched first.
func (c *Client) Rebuild(ctx context.Context, layer Layer) (io.ReadCloser, error) {
	return downloadRebuilt.call(ctx, c, layer)
}

func (c *child) rebuild(ctx context.Context, layer Layer) (io.ReadCloser, error) {
	chunks, err := c.chunksOf(ctx, layer)
	if err != nil {
		return nil, err
	}
	if chunks.CachedShare() < worthRebuilding {
		return nil, errors.New("most of its chunks are not here")
	}
	file, err := scratch.File(c.shelf.stateDir)
	if err != nil {
		return nil, err
	}
	blob := fetch.ReaderAt(ctx, parentSource{c.parent, layer.Blob})
	if err := chunks.Index.Rebuild(file, layer.Blob, blob, func(i int) ([]byte, error) { return chunks.Peek(ctx, i) }); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// Check reads a lazy layer's whole blob, which must have been verified, and makes sure
// that its index agrees with its tar. If not, the error wraps [ErrDisproved], and that
// index is never used again. The chunks are kept, for later layers that share them.
func (c *Client) Check(ctx context.Context, layer Layer) error {
	disagreement, err := ask(ctx, c, methodCheck, layer)
	if disagreement != "" {
		return errors.Join(fmt.Errorf("%w: %s", ErrDisproved, disagreement), c.disproved.add(layer))
	}
	return err
}

func (c *child) check(ctx context.Context, layer Layer) (disagreement string, err error) {
	chunks, err := c.chunksOf(ctx, layer)
	if err != nil {
		return "", err
	}
	blob, err := parentSource{c.parent, layer.Blob}.ReadRange(ctx, 0, layer.Index.BlobSize)
	if err != nil {
		return "", err
	}
	defer blob.Close()
	archive := index.Decompress(blob)
	defer archive.Close()
	switch err := chunks.Index.Check(archive); {
	case errors.Is(err, index.ErrCorrupt) || errors.Is(err, index.ErrUnsupported) || errors.Is(err, tar.ErrHeader):
		return err.Error(), nil
	case err != nil:
		return "", err
	}
	return "", chunks.Complete(ctx, 0)
}

// chunksOf keeps the layer open for as long as ctx lives.
func (c *child) chunksOf(ctx context.Context, layer Layer) (*fs.Chunks, error) {
	if !layer.IsLazy() {
		return nil, fmt.Errorf("layer %s has no index", layer.Blob)
	}
	l := c.shelf.layer(ctx, layer)
	if err := l.wait(ctx); err != nil {
		return nil, err
	}
	return l.Chunks(), nil
}
