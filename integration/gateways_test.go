package integration

// These tests check that our requests look like stock's to a registry, a gateway or a filter.

import (
	"net/http"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestAGatewayLeadsToAHostWithTokensOfItsOwn(t *testing.T) {
	s := newScene(t)
	root := s.fillAndDescribe()
	gateway := func(s *scene) (address, behind string, gate *tokenGate) {
		gate = newTokenGate(s.T, tokenRefusals["401 that says why"])
		behind = s.faultyFront(gate.before(noFault))
		return s.faultyFront(func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
			if r.Header.Get("Authorization") != "" {
				s.Error("the gateway got another host's token")
			}
			http.Redirect(w, r, "http://"+behind+r.URL.RequestURI(), http.StatusTemporaryRedirect)
		}), behind, gate
	}
	for mode, options := range bothModes {
		s.run(mode, func(s *scene) {
			address, behind, gate := gateway(s)
			requireLazyHit(s.T, s.build(s.loggedIn(behind, options), readAll(midStep(s.T, gate.expire)+";"), harness.ImportFlags(address+"/cache")...), root)
			require.Positive(s, gate.refused.Load())
		})
	}
	s.run("stock", func(s *scene) {
		address, behind, _ := gateway(s)
		require.True(s, s.build(s.loggedIn(behind, harness.DaemonOptions{Program: harness.Buildkitd}), readAll(""), harness.ImportFlags(address+"/cache")...).Printed(root))
	})
}

func TestARedirectToTheRegistrysOwnHostIsFollowedOnce(t *testing.T) {
	s := newScene(t)
	root := s.fillAndDescribe()
	for mode, options := range bothModes {
		s.run(mode, func(s *scene) {
			var redirects atomic.Int32
			redirect := redirectToOwnHost(&redirects)
			front := s.faultyFront(newTokenGate(s.T, tokenRefusals["403"]).before(func(w http.ResponseWriter, r *http.Request, registry http.Handler) {
				time.Sleep(50 * time.Millisecond) // so that requests overlap, as on a real network
				redirect(w, r, registry)
			}))
			s.requireAllRead(s.loggedIn(front, options), front, root)
			require.Positive(s, redirects.Load())
			require.LessOrEqual(s, int(redirects.Load()), len(s.cacheLayers()))
		})
	}
}

func TestRangesHaveTheHeadersOfStocksDownloads(t *testing.T) {
	s := newScene(t)
	root, big := s.fillAndDescribe(), s.bigLayer().Digest
	// The tests' stock daemon is built without its version number, so ignore versions.
	release := regexp.MustCompile(`/v0\.[\w.-]+`)
	headersOf := func(daemon *harness.Daemon) (seen map[string]bool) {
		var mu sync.Mutex
		seen = map[string]bool{}
		front := s.front(func(r *http.Request) {
			mu.Lock()
			defer mu.Unlock()
			if strings.HasSuffix(r.URL.Path, big.String()) {
				seen[release.ReplaceAllString(r.UserAgent(), "/VERSION")+"; "+r.Header.Get("Accept")] = true
			}
		})
		require.True(t, s.buildAndStop(daemon, s.dockerfile(readAll("")), harness.ImportFlags(front+"/cache")...).Printed(root))
		return seen
	}
	stocks := headersOf(s.stock())
	require.Len(t, stocks, 1)
	require.Equal(t, stocks, headersOf(s.ours()))
}
