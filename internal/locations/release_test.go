package locations

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/distribution/reference"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
)

// running maps the session of each running build to the build's start time.
type running map[string]time.Time

func (r running) IsRunning(session string) bool { return !r[session].IsZero() }

func (r running) AnyBeganBefore(moment time.Time) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(r)), func(start time.Time) bool { return start.Before(moment) })
}

func tableWithALayer(builds running) *Table {
	c := NewTable(builds)
	c.Add(ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerZstd, Digest: frozenBlob, Size: 1, Annotations: map[string]string{labels.LabelUncompressed: frozenBlob}})
	return c
}

func repositoryOf(t *testing.T, name string, sessions ...string) Location {
	named, err := reference.ParseNormalizedNamed("registry.example/" + name)
	require.NoError(t, err)
	return Location{Repository: Repository{Name: named}, Sessions: sessions}
}

func releaseAll(c *Table) {
	for _, blob := range c.WithCredentials() {
		c.Release(blob, false)
	}
}

func heldBy(c *Table) (held []string) {
	for _, l := range c.Get(frozenBlob).Locations {
		if l.Store != nil {
			held = append(held, fmt.Sprint(l.Store.Name, l.Sessions))
		} else {
			held = append(held, fmt.Sprint(reference.Path(l.Repository.Name), l.Sessions))
		}
	}
	return held
}

func TestSessionsAndSecretsAreHeldOnlyWhileTheyAreNeeded(t *testing.T) {
	for name, endNeed := range map[string]func(*Table){
		"stored": func(c *Table) { c.Release(frozenBlob, true) },
		"pruned": func(c *Table) { c.UnmarkAllBut(nil, time.Now()); releaseAll(c) },
	} {
		t.Run(name, func(t *testing.T) {
			builds := running{"a": time.Now(), "b": time.Now(), "c": time.Now()}
			c := tableWithALayer(builds)
			c.AddLocation(frozenBlob, repositoryOf(t, "app", "c", "b", "a"))
			c.AddLocation(frozenBlob, Location{Store: &Store{Name: "secret"}, Sessions: []string{"a"}})
			c.AddLocation(frozenBlob, Location{Store: &Store{Name: "client", ClientHasGone: func() bool { return false }}, Sessions: []string{"a"}})
			c.MarkDeferred(frozenBlob)

			delete(builds, "a")
			releaseAll(c)
			require.Equal(t, []string{"secret[a]", "app[c b]"}, heldBy(c))
			clear(builds)
			releaseAll(c)
			require.Equal(t, []string{"secret[a]", "app[c]"}, heldBy(c), "the layer still needs them")
			endNeed(c)
			require.Equal(t, []string{"app[]"}, heldBy(c))
		})
	}
}

func TestABuildThatRanBesideTheImporterKeepsTheSource(t *testing.T) {
	builds := running{"importer": time.Now(), "sharer": time.Now()}
	c := tableWithALayer(builds)
	c.AddLocation(frozenBlob, Location{Store: &Store{Name: "secret"}, Sessions: []string{"importer"}})
	delete(builds, "importer")
	releaseAll(c)
	require.Len(t, heldBy(c), 1)
	delete(builds, "sharer")
	builds["later"] = time.Now()
	releaseAll(c)
	require.Empty(t, heldBy(c))
}

func TestNoNumberOfBuildsPushesOutARunningOnesSource(t *testing.T) {
	c := tableWithALayer(running{"first": time.Now()})
	c.AddLocation(frozenBlob, repositoryOf(t, "first", "first"))
	for i := range 10 {
		c.AddLocation(frozenBlob, repositoryOf(t, fmt.Sprint("other", i), "ended"))
	}
	require.Equal(t, []string{"other9[ended]", "other8[ended]", "other7[ended]", "first[first]"}, heldBy(c))
}
