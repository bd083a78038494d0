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
	"net/url"
	"os"
	"time"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/util/sockets"
)

// Method is the URL path of a call, together with the call's request and response types.
type Method[Request, Response any] string

// Handle serves the method.
func (m Method[Request, Response]) Handle(mux *http.ServeMux, serve func(context.Context, Request) (Response, error)) {
	mux.HandleFunc(string(m), func(w http.ResponseWriter, r *http.Request) {
		var response Response
		request, err := readRequest[Request](r)
		if err == nil {
			response, err = serve(r.Context(), request)
		}
		if err != nil {
			refuse(w, err)
			return
		}
		_ = json.NewEncoder(w).Encode(response)
	})
}

// readRequest decodes the request's body. It reads the body to its end, because only then does net/http notice when
// the caller disconnects.
func readRequest[Request any](r *http.Request) (request Request, err error) {
	encoded, err := io.ReadAll(r.Body)
	if err == nil {
		err = json.Unmarshal(encoded, &request)
	}
	return request, err
}

// Call calls the method.
func (m Method[Request, Response]) Call(ctx context.Context, to Peer, request Request) (response Response, err error) {
	encoded, err := json.Marshal(request)
	if err != nil {
		return response, err
	}
	reply, err := to.post(ctx, string(m), encoded)
	if err != nil {
		return response, err
	}
	defer reply.Body.Close()
	err = json.NewDecoder(reply.Body).Decode(&response)
	return response, err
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

// post sends a request. If the peer rejects the call, post returns the error that the peer sent.
func (p Peer) post(ctx context.Context, path string, body []byte) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://lazylayerd"+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	response, err := p.Do(request)
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		return nil, fmt.Errorf("between lazylayerd and its FUSE server: %w", urlErr.Err)
	} else if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK {
		defer response.Body.Close()
		message, _ := io.ReadAll(response.Body)
		return nil, decodeError(message)
	}
	return response, nil
}

func refuse(w http.ResponseWriter, err error) {
	http.Error(w, encodeError(err), http.StatusInternalServerError)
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
