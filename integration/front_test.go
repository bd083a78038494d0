package integration

// A front is another address of the real registry, at which a test can play faults.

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
)

// fault answers a request, with the registry's help or without.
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

// secureFrontOf speaks TLS, and returns the file of its certificate too.
func (s *scene) secureFrontOf(behind string, play fault) (address, certificate string) {
	certificate, key := selfSigned(s.T)
	server := s.unstartedFrontOf(behind, play)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{must(tls.LoadX509KeyPair(certificate, key))(s.T)}}
	server.StartTLS()
	return server.Listener.Addr().String(), certificate
}

// front lets a test see each request first.
func (s *scene) front(see func(*http.Request)) (address string) {
	return s.faultyFront(func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		see(r)
		registry.ServeHTTP(w, r)
	})
}

// wanted returns a bounded range, which only we ask for: what BuildKit does with a fault is its own affair.
func wanted(r *http.Request) (first, last int64, ok bool) {
	_, err := fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-%d", &first, &last)
	return first, last, err == nil
}

// isProbe reports whether a Range header only asks if a layer is still there.
func isProbe(header string) bool {
	first, last, _ := strings.Cut(strings.TrimPrefix(header, "bytes="), "-")
	return first != "" && first == last
}

// onRanges plays a fault on those that it chooses, and counts them.
func onRanges(played *atomic.Int32, choose func(r *http.Request) bool, play fault) fault {
	return onlyWhile(func(r *http.Request) bool {
		if _, _, ok := wanted(r); !ok || !choose(r) {
			return false
		}
		played.Add(1)
		return true
	}, play)
}

// onRangesCountingReads plays a fault on every range, but does not count probes. A read does not wait for the answer
// to its blob's probe, so whether it has learned from that answer depends on the network's speed.
func onRangesCountingReads(reads *atomic.Int32, play fault) fault {
	return onRanges(new(atomic.Int32), always, func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		if !isProbe(r.Header.Get("Range")) {
			reads.Add(1)
		}
		play(w, r, registry)
	})
}

// onlyWhile plays a fault on every request, for as long as applies says so.
func onlyWhile(applies func(*http.Request) bool, play fault) fault {
	return func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		if applies(r) {
			play(w, r, registry)
		} else {
			registry.ServeHTTP(w, r)
		}
	}
}

// firstOf has each fault pass on to the next what it leaves to the registry.
func firstOf(faults ...fault) fault {
	if len(faults) == 0 {
		return noFault
	}
	return func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		faults[0](w, r, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { firstOf(faults[1:]...)(w, r, registry) }))
	}
}

// redirectToOwnHost sends ranges to another path, as Google's registry does, and counts those that are not probes.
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

// atFirstTry chooses a range once, and not when it is asked for again or resumed.
func atFirstTry() func(*http.Request) bool {
	var seen sync.Map
	return func(r *http.Request) bool {
		_, last, _ := wanted(r)
		_, again := seen.LoadOrStore(fmt.Sprint(path.Base(r.URL.Path), last), true)
		return !again
	}
}

func answerWith(status int, header ...string) fault {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		for i := 0; i < len(header); i += 2 {
			w.Header().Set(header[i], header[i+1])
		}
		w.WriteHeader(status)
	}
}

// askInstead has the registry send another range. An empty one is the whole blob.
func askInstead(change func(first, last int64) string) fault {
	return func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
		first, last, _ := wanted(r)
		r.Header.Set("Range", change(first, last))
		registry.ServeHTTP(w, r)
	}
}

// tamper lets a fault send the registry's answer as it likes.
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

// passingFaults each cost one more request.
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

// oddAnswers each hold the bytes that were asked for.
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

// frontForAllAtOnce, once armed, holds whole downloads of the given layers until so many are waiting.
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
