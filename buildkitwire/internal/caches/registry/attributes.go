package registry

import (
	"errors"
	"fmt"

	"github.com/distribution/reference"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches"
	"github.com/lazylayer/lazylayer/internal/locations"
)

func parseRepository(attrs map[string]string) (locations.Repository, error) {
	if attrs["ref"] == "" {
		return locations.Repository{}, errors.New("missing ref")
	}
	name, err := reference.ParseNormalizedNamed(attrs["ref"])
	if err != nil {
		return locations.Repository{}, fmt.Errorf("ref %q: %w", attrs["ref"], err)
	}
	insecure, err := caches.BoolAttribute(attrs, "registry.insecure", false)
	return locations.Repository{Name: reference.TagNameOnly(name), Insecure: insecure}, err
}
