package protocol

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"sync"
)

// causeTrailer is the HTTP trailer that carries the error if a response fails after its first byte.
const causeTrailer = "Cause"

var copyBuffers = sync.Pool{New: func() any { return new([128 << 10]byte) }}

// handleDownload registers a handler that answers Peer.download.
func handleDownload(mux *http.ServeMux, pattern string, open func(*http.Request) (io.ReadCloser, error)) {
	mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		body, err := open(r)
		if err != nil {
			refuse(w, err)
			return
		}
		defer body.Close()
		w.Header().Set("Trailer", causeTrailer)
		buffer := copyBuffers.Get().(*[128 << 10]byte)
		defer copyBuffers.Put(buffer)
		if _, err := io.CopyBuffer(flushingWriter{w}, body, buffer[:]); err != nil {
			w.Header().Set(causeTrailer, encodeError(err))
		}
	})
}

// flushingWriter flushes after every write, so that a chunk that a step is waiting for never sits in a buffer.
type flushingWriter struct{ response http.ResponseWriter }

func (w flushingWriter) Write(p []byte) (int, error) {
	n, err := w.response.Write(p)
	if err == nil {
		err = http.NewResponseController(w.response).Flush()
	}
	return n, err
}

// download returns a response that is a stream of bytes.
func (p Peer) download(ctx context.Context, path string, request []byte) (io.ReadCloser, error) {
	response, err := p.post(ctx, path, request) //nolint:bodyclose // the caller closes it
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
			return n, decodeError([]byte(cause))
		}
	}
	return n, err
}

// Download is a method whose response is a stream of bytes.
type Download[Request any] string

// Handle serves the method.
func (d Download[Request]) Handle(mux *http.ServeMux, open func(context.Context, Request) (io.ReadCloser, error)) {
	handleDownload(mux, string(d), func(r *http.Request) (io.ReadCloser, error) {
		request, err := readRequest[Request](r)
		if err != nil {
			return nil, err
		}
		return open(r.Context(), request)
	})
}

// Call calls the method.
func (d Download[Request]) Call(ctx context.Context, to Peer, request Request) (io.ReadCloser, error) {
	encoded, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	return to.download(ctx, string(d), encoded)
}
