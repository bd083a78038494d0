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

// Blobs is where the parent gets the bytes that the child asks for.
type Blobs interface {
	Source(blob digest.Digest) fetch.Source
	// Keep writes a whole blob to also, and stores it unless it is stored.
	Keep(ctx context.Context, blob digest.Digest, size int64, also io.Writer) error
}

// causeTrailer says why a response broke off after its first byte.
const causeTrailer = "Cause"

var copyBuffers = sync.Pool{New: func() any { return new([128 << 10]byte) }}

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

// handleDownload is the other side of peer.download.
func handleDownload(mux *http.ServeMux, pattern string, open func(*http.Request) (io.ReadCloser, error)) {
	mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		body, err := open(r)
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
	return s.parent.download(ctx, fmt.Sprintf("/range/%s/%d/%d", s.blob, offset, length), nil)
}

// readWhole ends cleanly only once the parent has verified and stored the blob.
func (s parentSource) readWhole(ctx context.Context, size int64) (io.ReadCloser, error) {
	return s.parent.download(ctx, fmt.Sprintf("/whole/%s/%d", s.blob, size), nil)
}

// download returns a response that is a stream of bytes.
func (p peer) download(ctx context.Context, path string, request []byte) (io.ReadCloser, error) {
	response, err := p.post(ctx, path, request) //nolint:bodyclose // by the caller
	if err != nil {
		return nil, err
	}
	return downloadBody{response.Body, response}, nil
}

type downloadBody struct {
	io.ReadCloser
	response *http.Response
}

func (b downloadBody) Read(dest []byte) (int, error) {
	n, err := b.ReadCloser.Read(dest)
	if errors.Is(err, io.EOF) {
		if cause := b.response.Trailer.Get(causeTrailer); cause != "" {
			return n, errors.New(cause)
		}
	}
	return n, err
}
