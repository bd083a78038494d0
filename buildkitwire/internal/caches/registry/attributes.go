package registry

import (
	"errors"
	"fmt"

	"github.com/distribution/reference"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches"
	"github.com/lazylayer/lazylayer/internal/origin"
)

func parseRepository(attrs map[string]string) (origin.Repository, error) {
	if attrs["ref"] == "" {
		return origin.Repository{}, errors.New("missing ref")
	}
	name, err := reference.ParseNormalizedNamed(attrs["ref"])
	if err != nil {
		return origin.Repository{}, fmt.Errorf("ref %q: %w", attrs["ref"], err)
	}
	insecure, err := caches.BoolAttribute(attrs, "registry.insecure", false)
	return origin.Repository{Name: reference.TagNameOnly(name), Insecure: insecure}, err
}
