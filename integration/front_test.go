package integration

// A front is a proxy for the real registry, in which a test can inject faults.

import (
	"compress/gzip"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// fault handles a request at a front. It may forward the request to the registry or answer by itself.
type fault func(w http.ResponseWriter, r *http.Request, registry http.Handler)

func noFault(w http.ResponseWriter, r *http.Request, registry http.Handler) { registry.ServeHTTP(w, r) }

func (s *scene) unstartedFront(play fault) *httptest.Server {
	return s.unstartedFrontOf(s.registry.Address, play)
}

func (s *scene) unstartedFrontOf(address string, play fault) *httptest.Server {
	registry := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address})
	registry.ErrorLog = log.New(io.Discard, "", 0)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { play(w, r, registry) }))
	s.Cleanup(server.Close)
	return server
}

func (s *scene) faultyFront(play fault) (address string) {
	return s.faultyFrontOf(s.registry.Address, play)
}

func (s *scene) faultyFrontOf(behind string, play fault) (address string) {
	server := s.unstartedFrontOf(behind, play)
	server.Start()
	return server.Listener.Addr().String()
}

// secureFrontOf starts a front that uses TLS, and returns its address and its certificate file.
func (s *scene) secureFrontOf(behind string, play fault) (address, certificate string) {
	certificate, key := selfSigned(s.T)
	server := s.unstartedFrontOf(behind, play)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{must(tls.LoadX509KeyPair(certificate, key))(s.T)}}
	server.StartTLS()
	return server.Listener.Addr().String(), certificate
}

// front starts a front that calls see with each request before forwarding it.
func (s *scene) front(see func(*http.Request)) (address string) {
	return s.faultyFront(func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		see(r)
		registry.ServeHTTP(w, r)
	})
}

// wanted returns the request's byte range, if the range has both ends.
// Only lazylayer sends such ranges, so tests use this to keep faults away from BuildKit's own requests.
func wanted(r *http.Request) (first, last int64, ok bool) {
	_, err := fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-%d", &first, &last)
	return first, last, err == nil
}

// isProbe reports whether a Range header asks for a single byte, which only checks that a layer still exists.
func isProbe(header string) bool {
	first, last, _ := strings.Cut(strings.TrimPrefix(header, "bytes="), "-")
	return first != "" && first == last
}

// onRanges injects a fault into the range requests that choose selects, and counts them in played.
func onRanges(played *atomic.Int32, choose func(r *http.Request) bool, play fault) fault {
	return onlyWhile(func(r *http.Request) bool {
		if _, _, ok := wanted(r); !ok || !choose(r) {
			return false
		}
		played.Add(1)
		return true
	}, play)
}

// onRangesCountingReads injects a fault into every range request, but counts only those that are not probes.
// A read does not wait for its blob's probe, so a count that included probes would depend on the network's speed.
func onRangesCountingReads(reads *atomic.Int32, play fault) fault {
	return onRanges(new(atomic.Int32), always, func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		if !isProbe(r.Header.Get("Range")) {
			reads.Add(1)
		}
		play(w, r, registry)
	})
}

// onlyWhile injects a fault into each request for which applies returns true.
func onlyWhile(applies func(*http.Request) bool, play fault) fault {
	return func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		if applies(r) {
			play(w, r, registry)
		} else {
			registry.ServeHTTP(w, r)
		}
	}
}

// firstOf chains faults. A request that one fault forwards goes to the next fault, and finally to the registry.
func firstOf(faults ...fault) fault {
	if len(faults) == 0 {
		return noFault
	}
	return func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		faults[0](w, r, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { firstOf(faults[1:]...)(w, r, registry) }))
	}
}

// redirectToOwnHost redirects range requests to another path on the same host, as Google's registry does.
// It counts the redirected requests, except probes.
func redirectToOwnHost(redirects *atomic.Int32) fault {
	return func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		blob, isRedirected := strings.CutPrefix(r.URL.Path, "/downloads")
		if _, _, isOurs := wanted(r); isOurs && !isRedirected {
			if !isProbe(r.Header.Get("Range")) {
				redirects.Add(1)
			}
			http.Redirect(w, r, "/downloads"+blob, http.StatusFound)
			return
		}
		r.URL.Path = blob
		registry.ServeHTTP(w, r)
	}
}

func hang(_ http.ResponseWriter, r *http.Request, _ http.Handler) { <-r.Context().Done() }

func always(*http.Request) bool { return true }

// atFirstTry selects only the first request for each range, and not a retry or a resumed download.
func atFirstTry() func(*http.Request) bool {
	var seen sync.Map
	return func(r *http.Request) bool {
		_, last, _ := wanted(r)
		_, again := seen.LoadOrStore(fmt.Sprint(path.Base(r.URL.Path), last), true)
		return !again
	}
}

// answerWith answers in the server's place. An error has the body that the real service would send.
func answerWith(status int, header ...string) fault {
	return func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		for i := 0; i < len(header); i += 2 {
			w.Header().Set(header[i], header[i+1])
		}
		if status >= http.StatusBadRequest {
			harness.Fail(w, r, status)
		} else {
			w.WriteHeader(status)
		}
	}
}

func refuseWith(refusal harness.RegistryError) fault {
	return func(w http.ResponseWriter, r *http.Request, _ http.Handler) { refusal.ServeHTTP(w, r) }
}

var slowDown = answerWith(http.StatusServiceUnavailable)

// askInstead rewrites the Range header before forwarding a request. An empty header asks for the whole blob.
func askInstead(change func(first, last int64) string) fault {
	return func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		first, last, _ := wanted(r)
		r.Header.Set("Range", change(first, last))
		registry.ServeHTTP(w, r)
	}
}

// tamper records the registry's response, and lets send decide what the client receives.
func tamper(send func(w http.ResponseWriter, r *http.Request, status int, body []byte)) fault {
	return func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		honest := httptest.NewRecorder()
		registry.ServeHTTP(honest, r)
		for key, values := range honest.Header() {
			w.Header()[key] = values
		}
		send(w, r, honest.Code, honest.Body.Bytes())
	}
}

func sendHalf(w http.ResponseWriter, status int, body []byte) {
	w.WriteHeader(status)
	_, _ = w.Write(body[:len(body)/2])
	_ = http.NewResponseController(w).Flush()
}

func reset(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
	if connection, _, err := http.NewResponseController(w).Hijack(); err == nil {
		_ = connection.(*net.TCPConn).SetLinger(0)
		_ = connection.Close()
	}
}

var stall = tamper(func(w http.ResponseWriter, r *http.Request, status int, body []byte) {
	sendHalf(w, status, body)
	<-r.Context().Done()
})

// passingFaults are transient faults. The client recovers from each with one more request.
var passingFaults = map[string]fault{
	"throttled":   answerWith(http.StatusTooManyRequests, "Retry-After", "0"),
	"unavailable": answerWith(http.StatusServiceUnavailable),
	"reset":       reset,
	"cut short":   tamper(func(w http.ResponseWriter, _ *http.Request, status int, body []byte) { sendHalf(w, status, body) }),
	"a shorter range": askInstead(func(first, last int64) string {
		return fmt.Sprintf("bytes=%d-%d", first, (first+last)/2)
	}),
	"a later range": askInstead(func(first, last int64) string { return fmt.Sprintf("bytes=%d-%d", min(first+1, last), last) }),
	"compressed unasked": tamper(func(w http.ResponseWriter, _ *http.Request, status int, body []byte) {
		w.Header().Del("Content-Length")
		w.Header().Set("Content-Encoding", "gzip")
		w.WriteHeader(status)
		compressor, _ := gzip.NewWriterLevel(w, gzip.NoCompression)
		_, _ = compressor.Write(body)
		_ = compressor.Close()
	}),
}

// oddAnswers are unusual responses that still contain the requested bytes.
var oddAnswers = map[string]fault{
	"a wider range": askInstead(func(first, _ int64) string { return fmt.Sprintf("bytes=%d-", first-min(first/2, 1000)) }),
	"200 for a range": tamper(func(w http.ResponseWriter, _ *http.Request, _ int, body []byte) {
		_, _ = w.Write(body)
	}),
	"no Content-Range": tamper(func(w http.ResponseWriter, _ *http.Request, status int, body []byte) {
		w.Header().Del("Content-Range")
		w.WriteHeader(status)
		_, _ = w.Write(body)
	}),
}

// frontForAllAtOnce starts a front that checks that downloads run in parallel. After arm is called, the front blocks
// whole-blob downloads of the given layers until the given number of downloads is waiting.
func (s *scene) frontForAllAtOnce(downloads int32) (address string, arm func([]ocispec.Descriptor) (met func() bool)) {
	var held sync.Map
	var waiting atomic.Int32
	var gaveUp atomic.Bool
	all := make(chan struct{})
	address = s.front(func(r *http.Request) {
		if _, ok := held.Load(path.Base(r.URL.Path)); !ok || r.Method != http.MethodGet || r.Header.Get("Range") != "" {
			return
		}
		if waiting.Add(1) == downloads {
			close(all)
		}
		select {
		case <-all:
		case <-time.After(20 * time.Second):
			gaveUp.Store(true)
		}
	})
	return address, func(layers []ocispec.Descriptor) func() bool {
		for _, layer := range layers {
			held.Store(layer.Digest.String(), true)
		}
		return func() bool { return waiting.Load() == downloads && !gaveUp.Load() }
	}
}
