package unpack

import (
	"context"
	"errors"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/util/growing"
)

// followedStore lets a job read its blob while BuildKit is still downloading it. A plain content store exposes a blob
// only once it is complete.
type followedStore struct {
	content.Store
	unpacker *unpacker
}

func (s followedStore) Writer(ctx context.Context, opts ...content.WriterOpt) (content.Writer, error) {
	writer, err := s.Store.Writer(ctx, opts...)
	if err != nil {
		return nil, err
	}
	var settings content.WriterOpts
	for _, opt := range opts {
		_ = opt(&settings) // the store has already accepted these options
	}
	if status, err := writer.Status(); err != nil || status.Offset > 0 {
		return writer, nil //nolint:nilerr // a resumed download is unpacked when it is done
	}
	waiting, ok := s.unpacker.awaited.LoadAndDelete(settings.Desc.Digest)
	if !ok {
		return writer, nil
	}
	file, err := compat.OpenDownload(s.unpacker.workerDir, settings.Ref)
	if err != nil {
		return writer, nil //nolint:nilerr // as above
	}
	begun := growing.New()
	begun.Begin(file)
	waiting <- begun
	return followedWriter{writer, begun}, nil
}

// followedWriter completes its download only if the blob has matched its digest.
type followedWriter struct {
	content.Writer
	download *growing.File
}

func (w followedWriter) Write(p []byte) (int, error) {
	n, err := w.Writer.Write(p)
	w.download.Grow(n)
	return n, err
}

var errBrokeOff = errors.New("its download broke off")

func (w followedWriter) Truncate(size int64) error {
	w.download.End(errBrokeOff)
	return w.Writer.Truncate(size)
}

func (w followedWriter) Commit(ctx context.Context, size int64, expected digest.Digest, opts ...content.Opt) error {
	err := w.Writer.Commit(ctx, size, expected, opts...)
	if err == nil {
		w.download.End(nil)
	}
	return err
}

func (w followedWriter) Close() error {
	w.download.End(errBrokeOff)
	return w.Writer.Close()
}
