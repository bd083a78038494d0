package registry

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/distribution/reference"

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
	insecure, err := boolAttribute(attrs, "registry.insecure", false)
	return origin.Repository{Name: reference.TagNameOnly(name), Insecure: insecure}, err
}

func boolAttribute(attrs map[string]string, key string, fallback bool) (bool, error) {
	text, ok := attrs[key]
	if !ok {
		return fallback, nil
	}
	value, err := strconv.ParseBool(text)
	if err != nil {
		return false, fmt.Errorf("%s=%q is neither true nor false", key, text)
	}
	return value, nil
}
