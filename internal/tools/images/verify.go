package images

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/opencontainers/go-digest"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
)

// Verified is a layer that passed [Verify].
type Verified struct {
	Digest digest.Digest `json:"digest"`
	DiffID digest.Digest `json:"diffID"`
	Size   int64         `json:"size"`
	// Indexed is set if it has a usable index, which then agrees with its tar.
	Indexed bool `json:"indexed"`
}

// Verify reads every layer whole, and checks its digest, its diff ID, and all that
// its index says. An empty platform means every image of an index.
func Verify(ctx context.Context, source, platform string, progress *Progress) ([]Verified, error) {
	all, err := list(ctx, source, platform)
	if err != nil {
		return nil, err
	}
	var layers []layer
	seen := map[[3]digest.Digest]bool{}
	for _, l := range all.layers {
		if claims := [3]digest.Digest{l.Digest, l.DiffID, l.index.TOCDigest}; !seen[claims] {
			seen[claims], layers = true, append(layers, l)
			progress.expect(l.Size)
		}
	}
	verified := make([]Verified, len(layers))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelLayers)
	for i, l := range layers {
		group.Go(func() error {
			opened, err := index.OpenAny(fetch.ReaderAt(ctx, l.source), l.index)
			if err != nil && !errors.Is(err, index.ErrUnsupported) {
				return fmt.Errorf("layer %s: %w", l.name, err)
			} else if err != nil {
				opened = nil
			}
			return l.readWhole(ctx, progress, func(blob io.Reader) (err error) {
				if verified[i], err = l.verify(blob, opened); err != nil {
					return fmt.Errorf("layer %s: %w", l.name, err)
				}
				return nil
			})
		})
	}
	return verified, group.Wait()
}

// verify checks one blob. opened is nil for a layer without an index.
func (l layer) verify(blob io.Reader, opened *index.Index) (Verified, error) {
	blobDigest, diffID := digest.SHA256.Digester(), l.diffIDDigester()
	blob = io.TeeReader(blob, blobDigest.Hash())
	checkTar := func(archive io.Reader) error {
		_, err := index.List(archive)
		if errors.Is(err, index.ErrUnsupported) { // the tar is still valid
			_, err = io.Copy(io.Discard, archive)
		}
		return err
	}
	var chunks errgroup.Group
	frames, copies := io.Pipe()
	if opened != nil {
		blob, checkTar = io.TeeReader(blob, copies), opened.Check
		chunks.Go(func() error {
			err := opened.CheckChunks(frames)
			frames.CloseWithError(err)
			return err
		})
	}
	archive := index.Decompress(blob)
	defer archive.Close()
	err := checkTar(io.TeeReader(archive, diffID.Hash()))
	copies.CloseWithError(err)
	if err := cmp.Or(err, chunks.Wait()); err != nil {
		return Verified{}, err
	}
	if err := l.checkDiffID(diffID.Digest()); err != nil {
		return Verified{}, err
	}
	return Verified{cmp.Or(l.Digest, blobDigest.Digest()), diffID.Digest(), l.Size, opened != nil}, nil
}

func (l layer) diffIDDigester() digest.Digester {
	if l.DiffID == "" {
		return digest.SHA256.Digester()
	}
	return l.DiffID.Algorithm().Digester()
}

func (l layer) checkDiffID(actual digest.Digest) error {
	if l.DiffID != "" && actual != l.DiffID {
		return fmt.Errorf("its diff ID is %s, but it is listed as %s", actual, l.DiffID)
	}
	return nil
}
