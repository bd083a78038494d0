package images

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/lazylayer/lazylayer/internal/oci/stores"
)

var typeField = regexp.MustCompile(`(?i)(^|,)"?type=|^ref=`)

// fromPipelineText turns the value of --import-cache, --export-cache or --output into a location.
// It returns any other location as it is. Its errors quote no attribute, because one may be a secret.
func fromPipelineText(location string) (string, error) {
	if _, err := os.Lstat(location); err == nil || !typeField.MatchString(location) {
		return location, nil
	}
	fields, err := csv.NewReader(strings.NewReader(strings.TrimSpace(location))).Read()
	if err != nil {
		return "", fmt.Errorf("the text with type= is not a list of KEY=VALUE: %w", err)
	}
	attributes := map[string]string{}
	for _, field := range fields {
		key, value, _ := strings.Cut(field, "=")
		attributes[strings.ToLower(strings.TrimSpace(key))] = value
	}
	switch kind := cmp.Or(attributes["type"], "registry"); kind {
	case "registry", "image":
		name, _, _ := strings.Cut(cmp.Or(attributes["ref"], attributes["name"]), ",") // an output can have several names
		if name == "" {
			return "", fmt.Errorf("type=%s needs ref=REFERENCE or name=REFERENCE", kind)
		}
		return name, nil
	case "local":
		dir := cmp.Or(attributes["src"], attributes["dest"])
		if dir == "" {
			return "", errors.New("type=local needs src=DIR or dest=DIR")
		} else if attributes["digest"] != "" {
			return "", errors.New("type=local cannot be opened by digest=; name its tag instead")
		}
		return stores.LayoutPrefix + dir + ":" + cmp.Or(attributes["tag"], stores.DefaultTag), nil
	default:
		return "", fmt.Errorf("a cache of type %.20q cannot be opened by this command, which reads type=registry and type=local",
			kind)
	}
}
