package mountserver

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

// Blobs is where the parent gets the bytes that the child asks for.
type Blobs interface {
	Source(blob digest.Digest) fetch.Source
	// Keep writes a whole blob to also, and stores it unless it is stored.
	Keep(ctx context.Context, blob digest.Digest, size int64, also io.Writer) error
}

// handleBlobs is the parent's side of parentSource.
func handleBlobs(mux *http.ServeMux, blobs Blobs) {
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
			err = blobs.Keep(r.Context(), blob, size, w)
		}
		if err != nil {
			w.Header().Set(causeTrailer, err.Error())
		}
	})
}

// parentSource is the child's view of a blob.
type parentSource struct {
	parent peer
	blob   digest.Digest
}

func (s parentSource) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	return s.parent.download(ctx, fmt.Sprintf("/range/%s/%d/%d", s.blob, offset, length), nil)
}

// readWhole ends cleanly only once the parent has verified and stored the blob.
func (s parentSource) readWhole(ctx context.Context, size int64) (io.ReadCloser, error) {
	return s.parent.download(ctx, fmt.Sprintf("/whole/%s/%d", s.blob, size), nil)
}
