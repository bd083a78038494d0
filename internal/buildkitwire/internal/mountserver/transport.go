package mountserver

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
	"strings"
	"time"

	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/sockets"
)

// method is a call's path, with its types.
type method[Request, Response any] string

func (m method[Request, Response]) handle(mux *http.ServeMux, serve func(context.Context, Request) (Response, error)) {
	mux.HandleFunc(string(m), func(w http.ResponseWriter, r *http.Request) {
		var response Response
		request, err := readRequest[Request](r)
		if err == nil {
			response, err = serve(r.Context(), request)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		_ = json.NewEncoder(w).Encode(response)
	})
}

// readRequest reads to the end, after which net/http notices a caller that gives up.
func readRequest[Request any](r *http.Request) (request Request, err error) {
	encoded, err := io.ReadAll(r.Body)
	if err == nil {
		err = json.Unmarshal(encoded, &request)
	}
	return request, err
}

func (m method[Request, Response]) call(ctx context.Context, to peer, request Request) (response Response, err error) {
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

const (
	parentSocket = "parent.sock"
	childSocket  = "mounts.sock"
)

func newServer(mux *http.ServeMux) *http.Server {
	return &http.Server{Handler: mux, ReadHeaderTimeout: time.Minute}
}

// peer is the other process.
type peer struct{ *http.Client }

func dial(dir *os.File, name string) peer {
	return peer{&http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", sockets.PathIn(dir, name))
		},
		MaxIdleConnsPerHost: 32,
		DisableCompression:  true,
	}}}
}

// post turns the peer's refusal into an error with the peer's own words.
func (p peer) post(ctx context.Context, path string, body []byte) (*http.Response, error) {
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
		return nil, errors.New(strings.TrimSpace(string(message)))
	}
	return response, nil
}
