package buildkitwire

import (
	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache/remotecache/signing"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/azblob"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/gha"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/local"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/objects"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/registry"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/s3"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// backends returns the backend for each type of cache. store is the worker's content store.
func (s *setup) backends(store content.Store, reader *blobs.Reader) map[string]backend.Backend {
	retry := ranges.Retry{Patience: s.settings.patience, Waiting: s.waits.Report}
	gitHub := &gha.Service{Retry: retry}
	if rules := s.daemon.Config.Cache.GHA; rules != nil {
		gitHub.Signing, gitHub.Verifier = *rules, signing.NewVerifier(rules.Verify.Policy, s.daemon.Verifier)
	}
	return map[string]backend.Backend{
		"azblob":   objects.Backend{Open: azblob.Service{Retry: retry}.Open, Blobs: reader},
		"gha":      objects.Backend{Open: gitHub.Open, Blobs: reader},
		"local":    local.Backend{Sessions: s.daemon.Sessions, Blobs: reader, Retry: retry},
		"registry": &registry.Backend{Registries: s.registries, Blobs: reader, Store: store, Retry: retry},
		"s3":       objects.Backend{Open: s3.Service{Retry: retry}.Open, Blobs: reader},
	}
}

// reopenStore restores access to an azblob or s3 cache's blobs after a restart, from the saved settings.
func reopenStore(saved map[string]string) *locations.Store {
	if azblob.HasSaved(saved) {
		return azblob.Reopen(saved)
	}
	return s3.Reopen(saved)
}
