package cachemounts

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/util/bklog"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/locations"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// Cache is an imported cache, or one scope of an imported cache.
type Cache struct {
	// Type and Attributes are as the build gave them.
	Type       string
	Attributes map[string]string
	IsLazy     bool
	// Find returns the one blob of a record without inputs.
	Find func(ctx context.Context, key digest.Digest) (ocispec.Descriptor, locations.Location, bool)
	// Blobs returns all blobs of the cache.
	Blobs func() map[digest.Digest]blobs.Copy
}

// importedCache is one build's view of an imported cache that contains cache mounts.
type importedCache struct {
	Cache
	build   *Build
	name    string
	rank    int
	options importOptions
	table   ocispec.Descriptor

	fetching sync.Once
	stored   []storedmount.Stored
	err      error // why the table could not be fetched
	showing  sync.Once
}

// mounts waits for the cache's table of mounts. It returns no mounts if the table cannot be fetched.
func (c *importedCache) mounts() []storedmount.Stored {
	c.fetching.Do(func() {
		b := c.build
		c.stored, c.err = storedmount.FetchTable(b.Context(), storedmount.BlobOf(c.table), b.manager.Blobs.Source)
		b.manager.Table.InCacheMount(c.table.Digest, c.table.Size, layer.Unused, "the table of cache mounts")
		if c.err != nil && b.Context().Err() == nil {
			bklog.G(b.Context()).Warn(c.warning())
			b.Warn(c.warning())
		}
	})
	return c.stored
}

func (c *importedCache) warning() string {
	return warning("the cache mounts in "+c.name+" cannot be used", c.err)
}

// failure returns why the table could not be fetched, unless it is damaged.
func (c *importedCache) failure() error {
	c.mounts()
	if c.err == nil || storedmount.IsDamage(c.err) {
		return nil
	}
	return c.err
}

func (b *Build) importedCaches() []*importedCache {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.imports)
}

// unreadImport returns the build's first import with mounts, if its table is out of reach. Otherwise it returns nil. A
// later import is only a fallback, whose mounts must not replace those of the first.
func (b *Build) unreadImport() *importedCache {
	if imports := b.importedCaches(); len(imports) > 0 && imports[0].failure() != nil {
		return imports[0]
	}
	return nil
}

// Import starts to fetch a cache's table of mounts, if it has one.
func (m *Manager) Import(ctx context.Context, users []*builds.Build, cache Cache) {
	table, location, ok := cache.Find(ctx, storedmount.TableKey)
	options, err := parseImport(cache.Attributes)
	if !ok || err != nil || !options.isOn { // Begin has reported the error
		return
	}
	for _, b := range builds.StatesOf[*Build](users...) {
		name := builds.CacheName(cache.Type, cache.Attributes)
		imported := &importedCache{Cache: cache, build: b, name: name, rank: b.rankOf(cache), options: options, table: table}
		b.register(table, location)
		b.Go(func(context.Context) { imported.mounts() })
		b.mu.Lock()
		b.imports = append(b.imports, imported)
		slices.SortStableFunc(b.imports, func(a, b *importedCache) int { return a.rank - b.rank })
		b.mu.Unlock()
	}
}

// rankOf returns a cache's position in the build's list of imports. The order of Import calls cannot be used, because
// BuildKit opens all caches concurrently.
func (b *Build) rankOf(cache Cache) int {
	for i, named := range b.Request.GetCache().GetImports() {
		attributes := maps.Clone(named.GetAttrs())
		delete(attributes, "digest") // the client adds this attribute to a type=local cache
		isSame := named.GetType() == cache.Type
		for key, value := range attributes {
			isSame = isSame && cache.Attributes[key] == value
		}
		if isSame {
			return i
		}
	}
	return len(b.Request.GetCache().GetImports())
}

// register notes where a blob is. A location without sessions gets the build's, so that it is kept while the build runs.
func (b *Build) register(blob ocispec.Descriptor, location locations.Location) {
	if len(location.Sessions) == 0 {
		location.Sessions = []string{b.Session()}
	}
	b.manager.Locations.Add(blob)
	b.manager.Locations.AddLocation(blob.Digest, location)
}

// candidate is a stored mount in one imported cache, from which a new mount could start.
type candidate struct {
	storedmount.Stored
	cache *importedCache
}

// candidates returns the stored mounts in the build's imports that the build may use, in the order of the imports. Of
// one import's copies of a mount, that of the most similar build comes first, and then the latest.
func (b *Build) candidates(ctx context.Context) (all []candidate) {
	job, commands := b.Job.ID, b.commands()
	likeness := func(stored storedmount.Stored) (count int) {
		for _, command := range commands[stored.ID] {
			if slices.Contains(stored.Commands, command) {
				count += 2
			}
		}
		if stored.Job == job {
			count++
		}
		return count
	}
	for _, cache := range b.importedCaches() {
		for _, stored := range slices.SortedStableFunc(slices.Values(cache.mounts()), func(x, y storedmount.Stored) int {
			return cmp.Or(likeness(y)-likeness(x), y.Used.Compare(x.Used))
		}) {
			if b.mayUse(stored) {
				all = append(all, candidate{stored, cache})
			}
		}
		if cache.err != nil { // the fetch belongs to no step, so it had no progress to write to
			cache.showing.Do(func() { builds.Show(ctx, cache.warning()) })
		}
	}
	return all
}

// commands returns what the build's steps run, by the ID of each mount that they have.
func (b *Build) commands() map[string][]uint64 {
	all := map[string][]uint64{}
	for _, s := range b.steps() {
		for id := range s.targets {
			all[id] = slices.Compact(slices.Sorted(slices.Values(append(all[id], uint64(s.command)))))
		}
	}
	return all
}

// candidatesFor returns the stored mounts that a mount could start from, each build's in the order of its imports. It
// also searches the imports of other running builds that use the mount, such as the targets of one bake. Those builds
// will share whatever contents the first step gives the mount. The build whose first copy was used last comes first,
// because the target that ends last exports what all of them wrote.
func (m *Manager) candidatesFor(ctx context.Context, mount *mount, users []*Build, sessions session.Group) (found []candidate) {
	id, all := mount.id(), slices.Clone(users)
	for _, b := range m.running() {
		if !slices.Contains(users, b) && b.importsMounts() && m.targetsOf(b)[id] != nil {
			all = append(all, b)
		}
	}
	if len(users) == 0 || slices.ContainsFunc(users, func(b *Build) bool { return b.refusesMounts }) {
		all = users
	}
	var byBuild [][]candidate
	for _, b := range all {
		own := slices.DeleteFunc(b.candidates(ctx), func(c candidate) bool {
			if c.ID != id || slices.ContainsFunc(users, func(b *Build) bool { return !b.mayUse(c.Stored) }) {
				return true
			}
			name, err := mount.nameIn(ctx, sessions)
			return err != nil || name != c.Name
		})
		if len(own) > 0 {
			byBuild = append(byBuild, own)
		}
	}
	slices.SortStableFunc(byBuild, func(a, b []candidate) int { return b[0].Used.Compare(a[0].Used) })
	for _, c := range slices.Concat(byBuild...) {
		isSame := func(other candidate) bool { return other.Listing == c.Listing && other.cache.name == c.cache.name }
		if !slices.ContainsFunc(found, isSame) {
			found = append(found, c)
		}
	}
	if len(found) > 1 {
		sortByNeeds(ctx, found, all...)
	}
	return found
}

// register tells the location table where the mount's blobs are.
func (c candidate) register(ctx context.Context) error {
	b := c.cache.build
	descriptors := []ocispec.Descriptor{c.Listing.Descriptor()}
	for _, pack := range c.Packs {
		descriptors = append(descriptors, chunked.Announce(pack.Descriptor(), chunked.Annotations(pack.Layer().Index)))
	}
	for _, desc := range descriptors {
		_, location, ok := c.cache.Find(ctx, storedmount.BlobKey(desc.Digest))
		if !ok {
			return fmt.Errorf("the cache lacks blob %s", desc.Digest)
		}
		b.register(desc, location)
	}
	return nil
}

func (c candidate) has(blob digest.Digest) bool {
	return slices.ContainsFunc(c.Blobs(), func(own storedmount.Blob) bool { return own.Digest == blob })
}

func (c candidate) whyNotLazy() error {
	switch manager := c.cache.build.manager; {
	case manager.Lazy == nil:
		return fmt.Errorf("lazy layers are off: %w", manager.NotLazy)
	case !c.cache.IsLazy:
		return fmt.Errorf("%s caches are not read in ranges", c.cache.Type)
	case c.cache.options.extract.match(c.ID):
		return errors.New(extractAttribute + " asks for that")
	case c.IsQuickerExtracted():
		return errors.New("the last builds created so many files in it that this is quicker")
	case c.cache.build.hasMetDamageIn(c.Stored):
		return errors.New("a part of it is damaged")
	}
	return nil
}
