package fs_test

import (
	"bytes"
	"errors"
	"io"

	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/containerd/stargz-snapshotter/estargz/zstdchunked"
	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"go.podman.io/storage/pkg/chunked/compressor"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// format is a blob format, written by the code of the tool that defines it.
type format struct {
	name, mediaType string
	// pack returns no digest if the format has no index.
	pack func(blob io.Writer, archive []byte) (digest.Digest, error)
	// coarse is set if the format's index has only whole seconds, and no access times.
	coarse bool
}

var ours = format{name: "zstd:chunked", mediaType: ocispec.MediaTypeImageLayerZstd, pack: func(blob io.Writer, archive []byte) (digest.Digest, error) {
	ref, err := index.Write(blob, bytes.NewReader(archive), 1)
	return ref.TOCDigest, err
}}

var ourCaches = format{name: "shared frames", mediaType: ocispec.MediaTypeImageLayerZstd, pack: func(blob io.Writer, archive []byte) (digest.Digest, error) {
	ref, err := index.WriteShared(blob, bytes.NewReader(archive), 1)
	return ref.TOCDigest, err
}}

var indexedFormats = []format{
	ours,
	ourCaches,
	{name: "podman", mediaType: ocispec.MediaTypeImageLayerZstd, pack: packAsPodman},
	{name: "stargz zstd", mediaType: ocispec.MediaTypeImageLayerZstd, coarse: true, pack: packAsStargz(estargz.WithCompression(&stargzZstd{
		Compressor: zstdchunked.Compressor{CompressionLevel: zstd.SpeedFastest},
	}))},
	{name: "eStargz", mediaType: ocispec.MediaTypeImageLayerGzip, coarse: true, pack: packAsStargz(estargz.WithCompressionLevel(1))},
	{name: "BuildKit's eStargz", mediaType: ocispec.MediaTypeImageLayerGzip, coarse: true, pack: packLosslessly},
}

var plainFormats = []format{
	{name: "tar", mediaType: ocispec.MediaTypeImageLayer, pack: plain(func(archive []byte) []byte { return archive })},
	{name: "gzip", mediaType: ocispec.MediaTypeImageLayerGzip, pack: plain(harness.Gzip)},
	{name: "zstd", mediaType: ocispec.MediaTypeImageLayerZstd, pack: plain(func(archive []byte) []byte { return zstd.EncodeTo(nil, archive) })},
}

func plain(compress func([]byte) []byte) func(io.Writer, []byte) (digest.Digest, error) {
	return func(blob io.Writer, archive []byte) (digest.Digest, error) {
		_, err := blob.Write(compress(archive))
		return "", err
	}
}

func packAsPodman(blob io.Writer, archive []byte) (digest.Digest, error) {
	annotations := map[string]string{}
	writer, err := compressor.ZstdCompressor(blob, annotations, new(1))
	if err != nil {
		return "", err
	}
	_, err = writer.Write(archive)
	err = errors.Join(err, writer.Close())
	return digest.Digest(annotations["io.github.containers.zstd-chunked.manifest-checksum"]), err
}

type stargzZstd struct {
	zstdchunked.Compressor
	zstdchunked.Decompressor
}

const stargzChunkSize = 100_000

func packAsStargz(compression estargz.Option) func(io.Writer, []byte) (digest.Digest, error) {
	return func(blob io.Writer, archive []byte) (digest.Digest, error) {
		built, err := estargz.Build(io.NewSectionReader(bytes.NewReader(archive), 0, int64(len(archive))), compression, estargz.WithChunkSize(stargzChunkSize))
		if err != nil {
			return "", err
		}
		defer built.Close()
		_, err = io.Copy(blob, built)
		return built.TOCDigest(), err
	}
}

func packLosslessly(blob io.Writer, archive []byte) (digest.Digest, error) {
	writer := estargz.NewWriterLevel(blob, 1)
	writer.ChunkSize = stargzChunkSize
	if err := writer.AppendTarLossLess(bytes.NewReader(archive)); err != nil {
		return "", err
	}
	return writer.Close()
}
