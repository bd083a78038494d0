package origin

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// running maps the session of each running build to the build's start time.
type running map[string]time.Time

func (r running) IsRunning(session string) bool { return !r[session].IsZero() }
func (running) CopiesOf(digest.Digest) []Copy   { return nil }

func (r running) AnyBeganBefore(moment time.Time) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(r)), func(start time.Time) bool { return start.Before(moment) })
}

func catalogWithALayer(builds running) *Catalog {
	c := NewCatalog(NewRegistries(nil, nil, ranges.Options{}), builds, layer.NewTable())
	c.Add(ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerZstd, Digest: frozenBlob, Size: 1, Annotations: map[string]string{labels.LabelUncompressed: frozenBlob}})
	return c
}

func repositoryOf(t *testing.T, name string, sessions ...string) Location {
	named, err := reference.ParseNormalizedNamed("registry.example/" + name)
	require.NoError(t, err)
	return Location{Repository: Repository{Name: named}, Sessions: sessions}
}

func heldBy(c *Catalog) (held []string) {
	e, _ := c.view(frozenBlob)
	for _, l := range e.locations {
		if l.Store != nil {
			held = append(held, fmt.Sprint(l.Store.Name, l.Sessions))
		} else {
			held = append(held, fmt.Sprint(reference.Path(l.Repository.Name), l.Sessions))
		}
	}
	return held
}

func TestSessionsAndSecretsAreHeldOnlyWhileTheyAreNeeded(t *testing.T) {
	for name, endNeed := range map[string]func(*Catalog){
		"stored": func(c *Catalog) { c.noteStored(frozenBlob) },
		"pruned": func(c *Catalog) { c.KeepOnly(t.Context(), nil, time.Now()) },
	} {
		t.Run(name, func(t *testing.T) {
			builds := running{"a": time.Now(), "b": time.Now(), "c": time.Now()}
			c := catalogWithALayer(builds)
			c.AddLocation(frozenBlob, repositoryOf(t, "app", "c", "b", "a"))
			c.AddLocation(frozenBlob, Location{Store: &Store{Name: "secret"}, Sessions: []string{"a"}})
			c.AddLocation(frozenBlob, Location{Store: &Store{Name: "client", ClientHasGone: func() bool { return false }}, Sessions: []string{"a"}})
			c.Keep(frozenBlob)

			delete(builds, "a")
			c.Release(t.Context())
			require.Equal(t, []string{"secret[a]", "app[c b]"}, heldBy(c))
			clear(builds)
			c.Release(t.Context())
			require.Equal(t, []string{"secret[a]", "app[c]"}, heldBy(c), "the layer still needs them")
			endNeed(c)
			require.Equal(t, []string{"app[]"}, heldBy(c))
		})
	}
}

func TestABuildThatRanBesideTheImporterKeepsTheSource(t *testing.T) {
	builds := running{"importer": time.Now(), "sharer": time.Now()}
	c := catalogWithALayer(builds)
	c.AddLocation(frozenBlob, Location{Store: &Store{Name: "secret"}, Sessions: []string{"importer"}})
	delete(builds, "importer")
	c.Release(t.Context())
	require.Len(t, heldBy(c), 1)
	delete(builds, "sharer")
	builds["later"] = time.Now()
	c.Release(t.Context())
	require.Empty(t, heldBy(c))
}

func TestNoNumberOfBuildsPushesOutARunningOnesSource(t *testing.T) {
	c := catalogWithALayer(running{"first": time.Now()})
	c.AddLocation(frozenBlob, repositoryOf(t, "first", "first"))
	for i := range 10 {
		c.AddLocation(frozenBlob, repositoryOf(t, fmt.Sprint("other", i), "ended"))
	}
	require.Equal(t, []string{"other9[ended]", "other8[ended]", "other7[ended]", "first[first]"}, heldBy(c))
}
