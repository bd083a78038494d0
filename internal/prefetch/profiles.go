package prefetch

import (
	"slices"

	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/origin"
)

// WithProfiles returns a copy of a chain, with the profiles that its layers were last imported with.
func WithProfiles(catalog *origin.Catalog, chain layer.Chain) (_ layer.Chain, anyProfile bool) {
	chain = slices.Clone(chain)
	for i := range chain {
		described, _ := catalog.Describe(chain[i].Blob)
		chain[i].Profile, anyProfile = described.Profile, anyProfile || described.Profile != ""
	}
	return chain, anyProfile
}
