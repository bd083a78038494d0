package compat

import (
	"context"
	"reflect"
	"slices"
	"unsafe"

	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/util/compression"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// ImportedResults is the storage behind an imported cache's keys. Without the optional LoadWithParents method, a hit
// would not add the steps below it to the daemon's own cache.
type ImportedResults interface {
	solver.CacheResultStorage
	LoadWithParents(context.Context, solver.CacheResult) (map[string]solver.Result, error)
}

// ImportedPart is one cache's keys and results. An import has several if it spans scopes or platforms.
type ImportedPart struct {
	ID      string
	Keys    solver.CacheKeyStorage
	Results ImportedResults
}

// SelectorsFrom returns the selectors of the links that start at a record without inputs. BuildKit stores a
// selector as plain text, and never interprets it. See TestAssumeALinksSelectorCanHoldAnyText.
func (p ImportedPart) SelectorsFrom(key digest.Digest) (selectors []string) {
	type linkWalker interface {
		WalkLinksAll(id string, visit func(id string, link solver.CacheInfoLink) error) error
	}
	if keys, ok := p.Keys.(linkWalker); ok {
		_ = keys.WalkLinksAll(RootRecordDigest(key).String(), func(_ string, link solver.CacheInfoLink) error {
			selectors = append(selectors, link.Selector.String())
			return nil // so the walk cannot fail
		})
	}
	return selectors
}

// PartsOf returns the keys and results from which an importer built its manager. BuildKit offers no accessor.
func PartsOf(manager solver.CacheManager) (parts []ImportedPart) {
	if combined, ok := privateField[[]solver.CacheManager](reflect.ValueOf(manager)); ok {
		for _, part := range combined {
			parts = append(parts, PartsOf(part)...)
		}
		return parts
	}
	keys, hasKeys := privateField[solver.CacheKeyStorage](reflect.ValueOf(manager))
	results, _ := privateField[solver.CacheResultStorage](reflect.ValueOf(manager))
	if imported, ok := results.(ImportedResults); ok && hasKeys {
		parts = append(parts, ImportedPart{manager.ID(), keys, imported})
	}
	return parts
}

// Combine is the reverse of PartsOf.
func Combine(ctx context.Context, parts []ImportedPart) solver.CacheManager {
	var managers []solver.CacheManager
	for _, part := range parts {
		managers = append(managers, solver.NewCacheManager(ctx, part.ID, part.Keys, part.Results))
	}
	if len(managers) == 1 {
		return managers[0]
	}
	return solver.NewCombinedCacheManager(managers, nil)
}

// privateField reads the first field that has the given type, in the struct that pointer points to.
func privateField[Field any](pointer reflect.Value) (none Field, ok bool) {
	if pointer.Kind() == reflect.Pointer && pointer.Elem().Kind() == reflect.Struct {
		for _, field := range pointer.Elem().Fields() {
			if field.Type() == reflect.TypeFor[Field]() {
				return *(*Field)(unsafe.Pointer(field.UnsafeAddr())), true
			}
		}
	}
	return none, false
}

// FitsCompression reports whether BuildKit would export an imported result without converting it.
func FitsCompression(chain []ocispec.Descriptor, wanted compression.Config) bool {
	fits := func(desc ocispec.Descriptor) bool { return compression.IsMediaType(wanted.Type, desc.MediaType) }
	isWrong := func(desc ocispec.Descriptor) bool { return !fits(desc) }
	return slices.ContainsFunc(chain, fits) && (!wanted.Force || !slices.ContainsFunc(chain, isWrong))
}
