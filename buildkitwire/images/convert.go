package images

import (
	archivetar "archive/tar"
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/index"
)

// ConvertOptions tunes Convert.
type ConvertOptions struct {
	// Level is the zstd level; zero means index.DefaultLevel.
	Level int
	// OnRead, if set, learns of every piece of a source layer that has been
	// read. It is called concurrently.
	OnRead func(bytes int)
}

// Convert rewrites a layer file as another, or an image or a cache in a
// registry as another, with every layer as zstd:chunked and no diff ID changed.
// dest appears whole or not at all. It returns the digest of what dest names.
func Convert(ctx context.Context, source, dest string, options ConvertOptions) (digest.Digest, error) {
	if options.Level == 0 {
		options.Level = index.DefaultLevel
	}
	if isFile(source) {
		return convertFile(ctx, source, dest, options)
	}
	if isFile(dest) {
		return "", fmt.Errorf("%q is a file, but a registry reference converts only to another", dest)
	}
	return convertReference(ctx, source, dest, options)
}

func convertFile(ctx context.Context, source, dest string, options ConvertOptions) (digest.Digest, error) {
	if !isFile(dest) && strings.Contains(dest, ":") {
		return "", fmt.Errorf("%q is no path, but a layer file converts only to another; write ./%[1]s if it is one", dest)
	}
	// A rename would put a plain file in the place of a device or a pipe.
	if info, err := os.Stat(dest); err == nil && !info.Mode().IsRegular() {
		return "", fmt.Errorf("%s is not a regular file", dest)
	}
	input, _, err := openLayerFile(source)
	if err != nil {
		return "", err
	}
	defer input.Close()
	temporary := filepath.Join(filepath.Dir(dest), ".lazylayer-"+rand.Text())
	output, err := os.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return "", fmt.Errorf("cannot write %s: %w", dest, errors.Unwrap(err))
	}
	defer os.Remove(temporary)
	defer output.Close()
	converted, err := convertLayer(ctx, output, input, options)
	if err != nil {
		return "", fmt.Errorf("converting %s: %w", source, err)
	}
	if err := output.Sync(); err != nil {
		return "", err
	}
	return converted.blob, os.Rename(temporary, dest)
}

type convertedLayer struct {
	blob, diffID digest.Digest
	index        index.Ref
}

// convertLayer takes a tar that is plain, gzip or zstd, and reads it to its end.
func convertLayer(ctx context.Context, dest io.Writer, source io.Reader, options ConvertOptions) (convertedLayer, error) {
	watched := readerFunc(func(p []byte) (int, error) {
		if err := context.Cause(ctx); err != nil {
			return 0, err
		}
		n, err := source.Read(p)
		if options.OnRead != nil {
			options.OnRead(n)
		}
		return n, err
	})
	decompressed, err := compression.DecompressStream(watched)
	if err != nil {
		return convertedLayer{}, err
	}
	defer decompressed.Close()
	tar := bufio.NewReader(decompressed)
	if _, err := tar.Peek(tarBlockSize); errors.Is(err, io.EOF) {
		return convertedLayer{}, errNoLayer
	} else if err != nil {
		return convertedLayer{}, err
	}
	blob, diffID := digest.SHA256.Digester(), digest.SHA256.Digester()
	ref, err := index.Write(io.MultiWriter(dest, blob.Hash()), io.TeeReader(tar, diffID.Hash()), options.Level)
	if errors.Is(err, archivetar.ErrHeader) {
		return convertedLayer{}, fmt.Errorf("%w: %w", errNoLayer, err)
	} else if err != nil {
		return convertedLayer{}, err
	}
	_, err = io.Copy(io.Discard, source) // its last Read is the one that verifies it
	return convertedLayer{blob.Digest(), diffID.Digest(), ref}, err
}

const tarBlockSize = 512

var errNoLayer = errors.New("it is not a layer: a tar, plain or compressed with gzip or zstd")
