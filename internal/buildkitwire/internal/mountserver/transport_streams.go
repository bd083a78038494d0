package mountserver

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"sync"
)

// causeTrailer says why a response broke off after its first byte.
const causeTrailer = "Cause"

var copyBuffers = sync.Pool{New: func() any { return new([128 << 10]byte) }}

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

// download is a method of the child whose response is a stream of bytes.
type download[Request any] string

func (d download[Request]) handle(mux *http.ServeMux, open func(context.Context, Request) (io.ReadCloser, error)) {
	handleDownload(mux, string(d), func(r *http.Request) (io.ReadCloser, error) {
		request, err := readRequest[Request](r)
		if err != nil {
			return nil, err
		}
		return open(r.Context(), request)
	})
}

func (d download[Request]) call(ctx context.Context, c *Client, request Request) (io.ReadCloser, error) {
	p, processErr := c.process()
	encoded, err := json.Marshal(request)
	if err := errors.Join(processErr, err); err != nil {
		return nil, err
	}
	return p.download(ctx, string(d), encoded)
}
