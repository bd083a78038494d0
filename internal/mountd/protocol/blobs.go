package protocol

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
)

// Blobs is where the daemon gets the bytes that the server asks for.
type Blobs interface {
	Source(blob digest.Digest) fetch.Source
	// Download writes a whole blob to dest, and fails unless it matches its digest.
	Download(ctx context.Context, blob digest.Digest, size int64, dest io.Writer) error
}

// HandleBlobs is the daemon's side of a [BlobSource].
func HandleBlobs(mux *http.ServeMux, blobs Blobs) {
	handleDownload(mux, "/range/{blob}/{offset}/{length}", func(r *http.Request) (io.ReadCloser, error) {
		offset, offsetErr := strconv.ParseInt(r.PathValue("offset"), 10, 64)
		length, lengthErr := strconv.ParseInt(r.PathValue("length"), 10, 64)
		blob, blobErr := digest.Parse(r.PathValue("blob"))
		if err := errors.Join(offsetErr, lengthErr, blobErr); err != nil {
			return nil, err
		}
		return blobs.Source(blob).ReadRange(r.Context(), offset, length)
	})
	mux.HandleFunc("/whole/{blob}/{size}", func(w http.ResponseWriter, r *http.Request) {
		size, sizeErr := strconv.ParseInt(r.PathValue("size"), 10, 64)
		blob, blobErr := digest.Parse(r.PathValue("blob"))
		w.Header().Set("Trailer", causeTrailer)
		err := errors.Join(sizeErr, blobErr)
		if err == nil {
			err = blobs.Download(r.Context(), blob, size, w)
		}
		if err != nil {
			w.Header().Set(causeTrailer, encodeError(err))
		}
	})
}

// BlobSource is the server's view of a blob.
type BlobSource struct {
	Daemon Peer
	Blob   digest.Digest
}

// ReadRange implements fetch.Source.
func (s BlobSource) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	return s.Daemon.download(ctx, fmt.Sprintf("/range/%s/%d/%d", s.Blob, offset, length), nil)
}

// ReadWhole ends cleanly only once the daemon has verified the blob.
func (s BlobSource) ReadWhole(ctx context.Context, size int64) (io.ReadCloser, error) {
	return s.Daemon.download(ctx, fmt.Sprintf("/whole/%s/%d", s.Blob, size), nil)
}
