// Package gha is the cache backend type=gha, for version 2 of GitHub's cache API. Version 1 is left to stock.
//
// The service stores immutable entries, and hands out signed URLs for their contents in Azure's storage. Each blob is
// one entry. Each manifest, which GitHub's users know as the index, is also one entry, and imports use the latest.
package gha

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"time"
	"weak"

	"github.com/moby/buildkit/cache/remotecache/signing"
	"github.com/opencontainers/go-digest"
	actionscache "github.com/tonistiigi/go-actions-cache"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/azure"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/objects"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

const (
	host = "GitHub's cache"
	// defaultTimeout is how long a call waits while it is throttled.
	defaultTimeout = 10 * time.Minute
)

// Service opens gha caches.
type Service struct {
	Retry ranges.Retry
	// Signing is the daemon's [cache.gha] configuration. Verifier must be set if Signing enables signing or
	// verification.
	Signing  signing.Config
	Verifier signing.Verifier

	mu sync.Mutex
	// clients has one client per token, so that a job's imports and exports share lookups and rate limit state. A
	// client and its token are dropped once nothing uses them.
	clients map[digest.Digest]weak.Pointer[client]
}

// addressOf chooses between the API's versions as stock does.
func addressOf(attrs map[string]string) (address string, isSecondVersion bool) {
	version, _ := strconv.Atoi(attrs["version"])
	if address, ok := attrs["url_v2"]; ok && version != 1 {
		if address == "" {
			address = attrs["url"]
		}
		return address, true
	}
	address = attrs["url"]
	return address, version > 1 || version == 0 && strings.Contains(address, "results-receiver.actions.githubusercontent.com")
}

// Open is for an [objects.Backend].
func (s *Service) Open(_ context.Context, attrs map[string]string) (objects.Cache, error) {
	const hint = "GitHub gives that variable to actions, and not to run steps"
	address, isSecondVersion := addressOf(attrs)
	switch {
	case attrs["token"] == "":
		return nil, errors.New("the gha cache has no token, which the client takes from ACTIONS_RUNTIME_TOKEN: " + hint)
	case address == "":
		return nil, errors.New("the gha cache has no url_v2, which the client takes from ACTIONS_RESULTS_URL: " + hint)
	case !isSecondVersion:
		return nil, backend.ErrLeftToStock
	case !azure.IsURL(address):
		return nil, errors.New("the gha cache's url_v2 is not a URL")
	}
	if text, ok := attrs["version"]; ok {
		if _, err := strconv.Atoi(text); err != nil {
			return nil, fmt.Errorf("version=%q is not a number", text)
		}
	}
	retry := s.Retry
	retry.Host, retry.Throttled = host, defaultTimeout
	if text, ok := attrs["timeout"]; ok {
		var err error
		retry.Throttled, err = time.ParseDuration(text)
		if err != nil {
			return nil, fmt.Errorf("timeout=%q is not a duration such as 90s or 5m", text)
		}
		retry.Patience = min(retry.Patience, retry.Throttled)
	}
	token, err := actionscache.New(attrs["token"], address, true, actionscache.Opt{})
	if err != nil {
		return nil, fmt.Errorf("the gha cache's token cannot be used: %w", err)
	}
	name, ok := attrs["scope"]
	if !ok {
		name = "buildkit"
	}
	return &store{
		client: s.clientFor(address, attrs["token"]), service: s, name: name, scopes: token.Scopes(),
		retry: retry, writer: azure.NewWriter(retry), opened: time.Now(),
	}, nil
}

func (s *Service) clientFor(address, token string) *client {
	id := digest.FromString(address + " " + token)
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.clients[id].Value(); c != nil {
		return c
	}
	if s.clients == nil {
		s.clients = map[digest.Digest]weak.Pointer[client]{}
	}
	c := &client{id: id, address: strings.TrimRight(address, "/"), token: token}
	s.clients[id] = weak.Make(c)
	runtime.AddCleanup(c, s.dropUnused, id)
	return c
}

func (s *Service) dropUnused(id digest.Digest) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.clients[id].Value() == nil {
		delete(s.clients, id)
	}
}
