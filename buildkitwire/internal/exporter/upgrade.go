package exporter

import (
	"github.com/moby/buildkit/util/compression"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
)

// Upgrade says which exports to lazy backends are written as zstd:chunked although they do not ask for it.
type Upgrade struct {
	// Zstd upgrades exports that ask for zstd. All also upgrades exports that name no compression.
	Zstd, All bool
}

// appliesTo reports whether to upgrade an export. It is false if the export's other attributes only suit the original
// compression.
func (u Upgrade) appliesTo(attrs map[string]string) bool {
	forbids := func(key string) bool {
		allows, err := backend.BoolAttribute(attrs, key, true)
		return err == nil && !allows
	}
	switch attrs["compression"] {
	case compression.Zstd.String():
		return (u.Zstd || u.All) && !forbids("force-compression")
	case "":
		return u.All && !forbids("force-compression") && !forbids("oci-mediatypes") && attrs["compression-level"] == ""
	default:
		return false
	}
}
