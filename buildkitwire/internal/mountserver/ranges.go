package mountserver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"sync"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
)

// causeTrailer says why a range broke off after its first byte.
const causeTrailer = "Cause"

var copyBuffers = sync.Pool{New: func() any { return new([128 << 10]byte) }}

// handleRanges is the parent's side of parentSource.
func handleRanges(mux *http.ServeMux, sources func(digest.Digest) fetch.Source) {
	mux.HandleFunc("/range/{blob}/{offset}/{length}", func(w http.ResponseWriter, r *http.Request) {
		offset, offsetErr := strconv.ParseInt(r.PathValue("offset"), 10, 64)
		length, lengthErr := strconv.ParseInt(r.PathValue("length"), 10, 64)
		blob, blobErr := digest.Parse(r.PathValue("blob"))
		var body io.ReadCloser
		err := errors.Join(offsetErr, lengthErr, blobErr)
		if err == nil {
			body, err = sources(blob).ReadRange(r.Context(), offset, length)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer body.Close()
		w.Header().Set("Trailer", causeTrailer)
		buffer := copyBuffers.Get().(*[128 << 10]byte)
		defer copyBuffers.Put(buffer)
		if _, err := io.CopyBuffer(flushingWriter{w}, body, buffer[:]); err != nil {
			w.Header().Set(causeTrailer, err.Error())
		}
	})
}

// flushingWriter keeps the chunk that a step waits for from sitting in a buffer.
type flushingWriter struct{ response http.ResponseWriter }

func (w flushingWriter) Write(p []byte) (int, error) {
	n, err := w.response.Write(p)
	if err == nil {
		err = http.NewResponseController(w.response).Flush()
	}
	return n, err
}

// parentSource is the child's view of a blob.
type parentSource struct {
	parent peer
	blob   digest.Digest
}

func (s parentSource) ReadRange(ctx context.Context, offset, length int64) (io.ReadCloser, error) {
	response, err := s.parent.post(ctx, fmt.Sprintf("/range/%s/%d/%d", s.blob, offset, length), nil) //nolint:bodyclose // by the caller
	if err != nil {
		return nil, err
	}
	return rangeBody{response.Body, response}, nil
}

type rangeBody struct {
	io.ReadCloser
	response *http.Response
}

func (b rangeBody) Read(dest []byte) (int, error) {
	n, err := b.ReadCloser.Read(dest)
	if errors.Is(err, io.EOF) {
		if cause := b.response.Trailer.Get(causeTrailer); cause != "" {
			return n, errors.New(cause)
		}
	}
	return n, err
}
