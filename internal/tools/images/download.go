package images

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"strings"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/util/scratch"
)

// openedLayer is a layer whose files can be read.
type openedLayer struct {
	*fs.Layer
	// rewritten is the temporary blob behind the layer, if the tar had to be rewritten.
	rewritten *os.File
}

func (l openedLayer) close() (err error) {
	if l.Layer != nil {
		err = l.Close()
	}
	if l.rewritten != nil {
		err = errors.Join(err, l.rewritten.Close())
	}
	return err
}

// download reads a whole layer into a temporary file. It also saves the blob to a second file, because it may have to
// read the blob twice.
func (l layer) download(ctx context.Context, cache *fetch.Cache, progress *Progress) (opened openedLayer, err error) {
	progress.expect(l.Size)
	spool, err := scratch.File("")
	if err != nil {
		return opened, err
	}
	defer spool.Close()
	err = l.readWhole(ctx, progress, func(blob io.Reader) error {
		if _, err := io.Copy(spool, blob); err != nil {
			return fmt.Errorf("layer %s: %w", l.name, err)
		}
		return nil
	})
	if err != nil {
		return opened, err
	}
	blob := func() io.Reader { return (*Progress)(nil).watch(ctx, io.NewSectionReader(spool, 0, l.Size)) }
	opened.Layer, err = l.stream(blob())
	if errors.Is(err, index.ErrUnsupported) {
		return l.rewrite(ctx, blob(), cache)
	}
	return opened, err
}

func (l layer) stream(blob io.Reader) (*fs.Layer, error) {
	file, err := scratch.File("")
	if err != nil {
		return nil, err
	}
	streamed, err := fs.StreamLayer(l.name, blob, l.DiffID, file)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return streamed, nil
}

// rewrite handles a tar that cannot be read in place, such as a tar with a sparse file. It writes a new tar that
// extracts to the same files, and compresses it so that holes take no space.
func (l layer) rewrite(ctx context.Context, blob io.Reader, cache *fetch.Cache) (opened openedLayer, err error) {
	if opened.rewritten, err = scratch.File(""); err != nil {
		return opened, err
	}
	plain, output := io.Pipe()
	defer plain.Close()
	go func() { output.CloseWithError(l.writePlainTar(output, blob)) }()
	const fastestLevel = 1
	ref, err := index.Write(opened.rewritten, (*Progress)(nil).watch(ctx, plain), fastestLevel)
	if err != nil {
		err = fmt.Errorf("layer %s: %w", l.name, err)
	} else {
		opened.Layer, err = fs.OpenLayer(ctx, l.name, fetch.File(opened.rewritten), ref, cache)
	}
	if err != nil {
		return openedLayer{}, errors.Join(err, opened.close())
	}
	return opened, nil
}

// writePlainTar fails unless the blob's tar matches the layer's diff ID.
func (l layer) writePlainTar(output io.Writer, blob io.Reader) error {
	decompressed := index.Decompress(blob)
	defer decompressed.Close()
	diffID := l.diffIDDigester()
	archive := io.TeeReader(decompressed, diffID.Hash())
	reader, writer := tar.NewReader(archive), tar.NewWriter(output)
	for {
		header, err := reader.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return err
		}
		if err := writer.WriteHeader(plainHeader(header)); err != nil {
			return err
		}
		if _, err := io.Copy(writer, reader); err != nil {
			return err
		}
	}
	if _, err := io.Copy(io.Discard, archive); err != nil {
		return err
	}
	if err := l.checkDiffID(diffID.Digest()); err != nil {
		return err
	}
	return writer.Close()
}

// plainHeader keeps only what extraction uses.
func plainHeader(header *tar.Header) *tar.Header {
	if header.Typeflag == tar.TypeXGlobalHeader {
		return &tar.Header{Typeflag: header.Typeflag, Name: header.Name}
	}
	owner := func(id int) int { // chown takes 32 bits, and all ones means "no change"
		return int(uint32(id) % math.MaxUint32)
	}
	plain := &tar.Header{
		Format: tar.FormatPAX, Typeflag: header.Typeflag, Name: strings.TrimRight(header.Name, "/"), Linkname: header.Linkname,
		Size: header.Size, Mode: header.Mode & 0o7777, Uid: owner(header.Uid), Gid: owner(header.Gid),
		ModTime: header.ModTime, AccessTime: header.AccessTime, PAXRecords: maps.Clone(header.PAXRecords),
	}
	maps.DeleteFunc(plain.PAXRecords, func(key, _ string) bool { return !strings.HasPrefix(key, "SCHILY.xattr.") })
	switch header.Typeflag {
	case tar.TypeGNUSparse:
		plain.Typeflag = tar.TypeReg
	case tar.TypeChar, tar.TypeBlock:
		plain.Devmajor, plain.Devminor = header.Devmajor, header.Devminor
	}
	return plain
}
