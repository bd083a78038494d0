package protocol

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/util/sockets"
)

// causeTrailer is the HTTP trailer that carries the error if a response fails after its first byte.
const causeTrailer = "Cause"

// Stream is the URL path of a call whose response is a stream of bytes.
type Stream[Request any] string

// Handle serves the call. Each write to the response is sent at once, so that a chunk that a step is waiting for
// never sits in a buffer.
func (s Stream[Request]) Handle(mux *http.ServeMux, serve func(context.Context, Request, io.Writer) error) {
	mux.HandleFunc(string(s), func(w http.ResponseWriter, r *http.Request) {
		var request Request
		encoded, err := io.ReadAll(r.Body) // only after the body's end does net/http notice when the caller disconnects
		if err == nil {
			err = json.Unmarshal(encoded, &request)
		}
		response := &flushingWriter{response: w}
		if err == nil {
			err = serve(r.Context(), request, response)
		}
		if err != nil && response.hasBegun {
			w.Header().Set(http.TrailerPrefix+causeTrailer, encodeError(err))
		} else if err != nil {
			http.Error(w, encodeError(err), http.StatusInternalServerError)
		}
	})
}

type flushingWriter struct {
	response http.ResponseWriter
	hasBegun bool
}

func (w *flushingWriter) Write(p []byte) (int, error) {
	w.hasBegun = true
	n, err := w.response.Write(p)
	if err == nil {
		err = http.NewResponseController(w.response).Flush()
	}
	return n, err
}

// Call returns once the response's first byte has arrived.
func (s Stream[Request]) Call(ctx context.Context, to Peer, request Request) (io.ReadCloser, error) {
	encoded, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	post, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://lazylayerd"+string(s), bytes.NewReader(encoded))
	if err != nil {
		return nil, err
	}
	response, err := to.Do(post)
	if err != nil {
		return nil, fmt.Errorf("between lazylayerd and its FUSE server: %w", ranges.WithoutURL(err))
	}
	if response.StatusCode != http.StatusOK {
		defer response.Body.Close()
		message, _ := io.ReadAll(response.Body)
		return nil, decodeError(message)
	}
	return streamBody{response.Body, response}, nil
}

type streamBody struct {
	io.ReadCloser
	response *http.Response
}

func (b streamBody) Read(dest []byte) (int, error) {
	n, err := b.ReadCloser.Read(dest)
	if errors.Is(err, io.EOF) && b.response.Trailer.Get(causeTrailer) != "" {
		return n, decodeError([]byte(b.response.Trailer.Get(causeTrailer)))
	}
	return n, err
}

// Method is a call whose response is one value.
type Method[Request, Response any] string

// Handle serves the call.
func (m Method[Request, Response]) Handle(mux *http.ServeMux, serve func(context.Context, Request) (Response, error)) {
	Stream[Request](m).Handle(mux, func(ctx context.Context, request Request, w io.Writer) error {
		response, err := serve(ctx, request)
		if err != nil {
			return err
		}
		return json.NewEncoder(w).Encode(response)
	})
}

// Call makes the call.
func (m Method[Request, Response]) Call(ctx context.Context, to Peer, request Request) (response Response, err error) {
	body, err := Stream[Request](m).Call(ctx, to, request)
	if err != nil {
		return response, err
	}
	defer body.Close()
	encoded, err := io.ReadAll(body)
	if err == nil {
		err = json.Unmarshal(encoded, &response)
	}
	return response, err
}

// Action is a call without a response.
type Action[Request any] string

// Handle serves the call.
func (a Action[Request]) Handle(mux *http.ServeMux, serve func(context.Context, Request) error) {
	Stream[Request](a).Handle(mux, func(ctx context.Context, request Request, _ io.Writer) error { return serve(ctx, request) })
}

// Call returns once the action has ended.
func (a Action[Request]) Call(ctx context.Context, to Peer, request Request) error {
	body, err := Stream[Request](a).Call(ctx, to, request)
	if err != nil {
		return err
	}
	return body.Close()
}

// NewServer serves what was added to mux.
func NewServer(mux *http.ServeMux) *http.Server {
	return &http.Server{Handler: mux, ReadHeaderTimeout: time.Minute}
}

// Peer is the other process.
type Peer struct{ *http.Client }

// Dial returns the peer that listens on the named socket in dir. It does not connect until the first call.
func Dial(dir *os.File, name string) Peer {
	return Peer{&http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", sockets.PathIn(dir, name))
		},
		MaxIdleConnsPerHost: 32,
		DisableCompression:  true,
	}}}
}

func encodeError(err error) string {
	text, _ := json.Marshal(layer.Classify("", err)) // encoding this type cannot fail
	return string(text)
}

func decodeError(text []byte) error {
	decoded := &layer.Error{}
	if err := json.Unmarshal(text, decoded); err != nil {
		return fmt.Errorf("between lazylayerd and its FUSE server: %w", err)
	}
	return decoded
}
