package index

import (
	"bufio"
	"io"

	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

// Decompress returns the tar in a blob that is gzip, zstd or not compressed. It decompresses on its own
// goroutine, in parallel with the reader of the result.
func Decompress(blob io.Reader) io.ReadCloser {
	archive, output := io.Pipe()
	go func() { output.CloseWithError(decompressTo(output, bufio.NewReaderSize(blob, 128<<10))) }()
	return archive
}

func decompressTo(output io.Writer, blob *bufio.Reader) error {
	const longestMagic = 10
	magic, _ := blob.Peek(longestMagic) // the next read reports any error again
	buffered := bufio.NewWriterSize(output, 256<<10)
	var archive io.WriterTo = blob
	switch compression.DetectCompression(magic) {
	case compression.Gzip:
		decoder, err := gzip.NewReader(blob)
		if err != nil {
			return err
		}
		archive = decoder
	case compression.Zstd:
		decoder, err := zstd.NewReader(blob, zstd.WithDecoderConcurrency(1))
		if err != nil {
			return err
		}
		defer decoder.Close()
		archive = decoder
	}
	if _, err := archive.WriteTo(buffered); err != nil {
		return err
	}
	return buffered.Flush()
}
