package images

import (
	archivetar "archive/tar"
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/index"
)

// ConvertOptions tunes Convert.
type ConvertOptions struct {
	// Level is the zstd level; zero means index.DefaultLevel.
	Level int
	// ForStargz gives an image's layers the annotation that stargz-snapshotter and unmodified BuildKit read, instead of
	// podman's. A cache's layers always get the stargz annotation.
	ForStargz bool
	Progress  *Progress
}

// Convert rewrites a layer file, an image or a cache with every layer as zstd:chunked, without changing any diff ID.
// dest is written completely or not at all. Convert returns the digest of the result.
func Convert(ctx context.Context, source, dest string, options ConvertOptions) (digest.Digest, error) {
	options.Level = cmp.Or(options.Level, index.DefaultLevel)
	source, sourceErr := fromPipelineText(source)
	dest, destErr := fromPipelineText(dest)
	if err := cmp.Or(sourceErr, destErr); err != nil {
		return "", err
	} else if isFile(source) {
		return convertFile(ctx, source, dest, options)
	}
	if isFile(dest) {
		return "", fmt.Errorf("%q is a file, but an image or a cache converts only to a registry reference or to oci:DIR", dest)
	}
	return convertManifests(ctx, source, dest, options)
}

func convertFile(ctx context.Context, source, dest string, options ConvertOptions) (digest.Digest, error) {
	if !isFile(dest) && strings.Contains(dest, ":") {
		return "", fmt.Errorf("%q is no path, but a layer file converts only to another; write ./%[1]s if it is one", dest)
	}
	// A rename would put a plain file in the place of a device or a pipe.
	if info, err := os.Stat(dest); err == nil && !info.Mode().IsRegular() {
		return "", fmt.Errorf("%s is not a regular file", dest)
	}
	input, size, err := openLayerFile(source)
	if err != nil {
		return "", err
	}
	defer input.Close()
	output, err := renameio.NewPendingFile(dest, renameio.WithTempDir(filepath.Dir(dest)), renameio.WithPermissions(0o666))
	if err != nil {
		return "", fmt.Errorf("cannot write %s: %w", dest, errors.Unwrap(err))
	}
	defer output.Cleanup() //nolint:errcheck // it matters only after another error
	options.Progress.expect(size)
	converted, err := convertLayer(output, options.Progress.watch(ctx, input), options.Level)
	if err != nil {
		return "", fmt.Errorf("converting %s: %w", source, err)
	}
	return converted.blob, output.CloseAtomicallyReplace()
}

type convertedLayer struct {
	blob, diffID digest.Digest
	index        index.Ref
	annotations  map[string]string
}

func (l convertedLayer) descriptor() ocispec.Descriptor {
	return ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerZstd, Digest: l.blob, Size: l.index.BlobSize}
}

// convertLayer takes a tar that is plain, gzip or zstd, and reads it to its end.
func convertLayer(dest io.Writer, source io.Reader, level int) (convertedLayer, error) {
	decompressed := index.Decompress(source)
	defer decompressed.Close()
	tar := bufio.NewReader(decompressed)
	if err := checkTarLength(tar); err != nil {
		return convertedLayer{}, err
	}
	blob, diffID := digest.SHA256.Digester(), digest.SHA256.Digester()
	ref, err := index.Write(io.MultiWriter(dest, blob.Hash()), io.TeeReader(tar, diffID.Hash()), level)
	if errors.Is(err, archivetar.ErrHeader) {
		return convertedLayer{}, fmt.Errorf("%w: %w", errNoLayer, err)
	} else if err != nil {
		return convertedLayer{}, err
	}
	_, err = io.Copy(io.Discard, source) // the source is verified only when it is read to the end
	return convertedLayer{blob: blob.Digest(), diffID: diffID.Digest(), index: ref}, err
}

var errNoLayer = errors.New("it is not a layer: a tar, plain or compressed with gzip or zstd")

// checkTarLength rejects a tar that is shorter than one block. It accepts an empty tar, which extracts to nothing.
func checkTarLength(tar *bufio.Reader) error {
	const blockSize = 512
	switch start, err := tar.Peek(blockSize); {
	case !errors.Is(err, io.EOF):
		return err
	case len(start) > 0:
		return errNoLayer
	}
	return nil
}

// checkIsTar reads only the first header.
func checkIsTar(blob io.Reader) error {
	decompressed := index.Decompress(blob)
	defer decompressed.Close()
	tar := bufio.NewReader(decompressed)
	if err := checkTarLength(tar); err != nil {
		return err
	}
	switch _, err := archivetar.NewReader(tar).Next(); {
	case errors.Is(err, io.EOF) || errors.Is(err, archivetar.ErrInsecurePath):
		return nil
	case errors.Is(err, archivetar.ErrHeader):
		return errNoLayer
	default:
		return err
	}
}
