// Package mountserver serves FUSE from a supervised child process, because
// BuildKit reads snapshots itself and a process that reads its own mount can
// deadlock beyond the reach of SIGKILL.
//
// The child holds indexes, trees, streamed tars and the chunk cache. It has no
// network and no credentials: it asks the parent for ranges of blobs. Both
// directions are HTTP over unix sockets in the state directory, between two copies
// of one binary, so the protocol needs no version.
//
// An unmounted layer is an empty directory, which would make a build silently
// wrong. Call [Client.Mount] before every use of one.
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

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/fs"
)

// Command is the hidden subcommand under which the binary must call [Serve].
const Command = "serve-mounts"

// Opened says how much of a chain can be served.
type Opened struct {
	// Served holds each layer up to the first that has to be extracted. A lazy
	// one has the true size of its tail.
	Served []Layer
	// Declined says why that layer has to be, if there is one.
	Declined *Declined
}

// Declined is a sound layer that FUSE cannot serve.
type Declined struct {
	Reason string
	// ForItsIndex is set if it may do better when it is streamed.
	ForItsIndex bool
}

func (d *Declined) Error() string { return d.Reason }

type openRequest struct {
	Chain Chain
	// Loose layers are opened after it, without knowing what they stand on.
	Loose []Layer
}

type mountRequest struct {
	Chain  Chain
	Dirs   []string // per layer; empty where nothing is to be mounted
	Warmer uint32
}

type prefetchRequest struct {
	Chain Chain
	Paths []string
}

type readFailure struct {
	Dir   string
	Cause string
}

// Guess lists files of the layer mounted at Dir that a step is likely to open soon.
type Guess struct {
	Dir   string
	Files []fs.Expected
}

type nothing struct{}

// method is a call's path, with its types.
type method[Request, Response any] string

const (
	methodOpen        method[openRequest, Opened]                      = "/open"
	methodMount       method[mountRequest, nothing]                    = "/mount"
	methodAnticipate  method[[]Layer, nothing]                         = "/anticipate"
	methodPrefetch    method[prefetchRequest, nothing]                 = "/prefetch"
	methodProfiles    method[[]Layer, map[digest.Digest]fetch.Profile] = "/profiles"
	methodComplete    method[Layer, bool]                              = "/complete"
	methodKeepOnly    method[[]digest.Digest, nothing]                 = "/keep-only"
	methodCheck       method[Layer, string]                            = "/check"
	methodWaits       method[nothing, map[digest.Digest]time.Duration] = "/waits"
	methodPing        method[nothing, nothing]                         = "/ping"
	methodReadFailure method[readFailure, nothing]                     = "/read-failure"
	methodGuess       method[Guess, nothing]                           = "/guess"

	downloadExpected download[Chain] = "/expected"
	downloadRebuilt  download[Layer] = "/rebuild"
)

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

// socketPath goes through an open directory, because a state directory's own
// path can be too long for a socket address.
func socketPath(dir *os.File, name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), name)
}

func listen(dir *os.File, name string) (*net.UnixListener, error) {
	path := socketPath(dir, name)
	if err := os.Remove(path); err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	return net.ListenUnix("unix", &net.UnixAddr{Name: path, Net: "unix"})
}

func newServer(mux *http.ServeMux) *http.Server {
	return &http.Server{Handler: mux, ReadHeaderTimeout: time.Minute}
}

// peer is the other process.
type peer struct{ *http.Client }

func dial(dir *os.File, name string) peer {
	return peer{&http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socketPath(dir, name))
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
