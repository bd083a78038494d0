// Package contentsource reads blobs through containerd's content API, which both builders and their clients
// serve. It replaces containerd's own client, which makes a call for every ReadAt.
//
// Nothing here verifies the bytes. A range that is left open delays the server's shutdown.
package contentsource

import (
	"context"
	"io"

	contentapi "github.com/containerd/containerd/api/services/content/v1"
	"github.com/opencontainers/go-digest"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// Source is a fetch.Source that makes one streaming call per range.
type Source struct {
	Connection grpc.ClientConnInterface
	Blob       digest.Digest
	// Header is sent with every call.
	Header metadata.MD
	// Explain, if not nil, rewords the error of a call.
	Explain func(error) error
}

// ReadRange implements fetch.Source.
func (s Source) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	ctx, cancel := context.WithCancel(metadata.NewOutgoingContext(ctx, s.Header))
	request := &contentapi.ReadContentRequest{Digest: s.Blob.String(), Offset: offset, Size: length}
	stream, err := contentapi.NewContentClient(s.Connection).Read(ctx, request)
	if err != nil {
		cancel()
		return nil, s.explain(err)
	}
	return &body{source: s, stream: stream, cancel: cancel}, nil
}

func (s Source) explain(err error) error {
	if s.Explain == nil || err == io.EOF { //nolint:errorlint // only the bare one is a stream's end
		return err
	}
	return s.Explain(err)
}

type body struct {
	source Source
	stream contentapi.Content_ReadClient
	cancel context.CancelFunc
	unread []byte
}

func (b *body) Read(dest []byte) (int, error) {
	for len(b.unread) == 0 {
		message, err := b.stream.Recv()
		if err != nil {
			return 0, b.source.explain(err)
		}
		b.unread = message.GetData()
	}
	n := copy(dest, b.unread)
	b.unread = b.unread[n:]
	return n, nil
}

func (b *body) Close() error {
	b.cancel()
	return nil
}
