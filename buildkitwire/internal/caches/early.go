package caches

import (
	"context"
	"sync"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// EarlyOpener is a Backend that can start opening a cache before BuildKit asks for it.
type EarlyOpener interface {
	// OpenEarly returns immediately. The function that it returns waits for the cache. ctx ends with the build.
	OpenEarly(ctx context.Context, sessionID string, attrs map[string]string) LikeliestChain
}

// LikeliestChain waits until a cache is open, and returns the chain that a hit is most likely to use, if any.
type LikeliestChain func() ([]ocispec.Descriptor, locations.Location)

// NoChain is the LikeliestChain of a cache that is not opened early. The later import reports any error.
func NoChain() ([]ocispec.Descriptor, locations.Location) { return nil, locations.Location{} }

// EarlyOpens passes the caches that an [EarlyOpener] has started opening to the same session's import. The zero value
// is ready to use.
type EarlyOpens[Opened any] struct {
	begun syncmap.Map[earlyKey, func() (Opened, error)]
}

type earlyKey struct{ session, name string }

// Begin keeps the result of open until ctx ends. name identifies the cache within the session, and must hold no secret.
func (e *EarlyOpens[Opened]) Begin(ctx context.Context, sessionID, name string, open func() (Opened, error), chainOf func(Opened) ([]ocispec.Descriptor, locations.Location)) LikeliestChain {
	key, result := earlyKey{sessionID, name}, sync.OnceValues(open)
	if _, known := e.begun.LoadOrStore(key, result); known {
		return NoChain
	}
	context.AfterFunc(ctx, func() { e.begun.Delete(key) })
	return func() ([]ocispec.Descriptor, locations.Location) {
		opened, err := result()
		if err != nil {
			return NoChain()
		}
		return chainOf(opened)
	}
}

// TakeOver returns the cache that one of the sessions has started opening. It calls open only if there is none.
func (e *EarlyOpens[Opened]) TakeOver(sessions []string, name string, open func() (Opened, error)) (Opened, error) {
	for _, id := range sessions {
		if begun, ok := e.begun.LoadAndDelete(earlyKey{id, name}); ok {
			open = begun
		}
	}
	return open()
}
