package cachemounts

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/docker/go-units"
)

// These are the cache attributes for cache mounts. The same list of attributes is valid for both import and export.
const (
	switchAttribute  = "cache-mounts"
	includeAttribute = "cache-mounts-include"
	excludeAttribute = "cache-mounts-exclude"
	maxSizeAttribute = "cache-mounts-max-size"
	trimAttribute    = "cache-mounts-trim"
	extractAttribute = "cache-mounts-extract"
)

var attributes = []string{switchAttribute, includeAttribute, excludeAttribute, maxSizeAttribute, trimAttribute, extractAttribute}

const (
	defaultMaxSize = 10 << 30
	// minMaxSize also catches a number whose unit was left out.
	minMaxSize = 1 << 20
	// defaultTrim lists the mounts that may be trimmed by default, because their tools cope with any missing file.
	// Go's module cache and cargo's do not.
	defaultTrim = "*go-build;*ccache;*.npm;/var/cache/apt"
)

// Defaults are the daemon-wide settings for cache mounts.
type Defaults struct {
	// Export says whether an export without the cache-mounts attribute includes cache mounts.
	Export bool
	// Exclude is added to each export's own list of excluded mounts.
	Exclude string
}

// ExportOptions are the options of one export that includes cache mounts.
type ExportOptions struct {
	include, exclude, trim patterns
	maxSize                int64
}

func (o *ExportOptions) wants(id string) bool {
	return (len(o.include) == 0 || o.include.match(id)) && !o.exclude.match(id)
}

// ParseExport parses an export's attributes. It returns nil if the export should not include cache mounts.
func (m *Manager) ParseExport(attrs map[string]string) (*ExportOptions, error) {
	isOn, err := parseSwitch(attrs, m.Defaults.Export)
	if err != nil {
		return nil, err
	}
	o := &ExportOptions{
		include: parsePatterns(attrs[includeAttribute]), exclude: parsePatterns(attrs[excludeAttribute] + ";" + m.Defaults.Exclude),
		trim: parsePatterns(defaultTrim), maxSize: defaultMaxSize,
	}
	if text, isSet := attrs[includeAttribute]; isSet && len(o.include) == 0 { // probably an unset shell variable
		return nil, fmt.Errorf("%s=%q names no cache mount", includeAttribute, text)
	}
	if text, isSet := attrs[trimAttribute]; isSet {
		o.trim = parsePatterns(text)
	}
	if text, isSet := attrs[maxSizeAttribute]; isSet {
		if o.maxSize, err = units.RAMInBytes(strings.TrimSpace(text)); err != nil || o.maxSize < minMaxSize {
			return nil, fmt.Errorf("%s=%q is not a size of %s or more, such as 2GiB", maxSizeAttribute, text, units.BytesSize(minMaxSize))
		}
	}
	if !isOn {
		return nil, nil
	}
	return o, nil
}

type importOptions struct {
	isOn    bool
	extract patterns
}

func parseImport(attrs map[string]string) (importOptions, error) {
	isOn, err := parseSwitch(attrs, true)
	return importOptions{isOn, parsePatterns(attrs[extractAttribute])}, err
}

// parseSwitch reads the cache-mounts attribute. It also rejects misspelled attributes, because a typo could export a
// mount that was meant to be excluded.
func parseSwitch(attrs map[string]string, fallback bool) (bool, error) {
	for key := range attrs {
		if strings.HasPrefix(strings.ToLower(strings.ReplaceAll(strings.TrimSpace(key), "_", "-")), "cache-mount") && !slices.Contains(attributes, key) {
			return false, fmt.Errorf("the cache attribute %.100q is not one of %s", key, strings.Join(attributes, ", "))
		}
	}
	text, isSet := attrs[switchAttribute]
	if !isSet {
		return fallback, nil
	}
	isOn, err := strconv.ParseBool(strings.TrimSpace(text))
	if err != nil {
		return false, fmt.Errorf("%s=%.100q is neither true nor false", switchAttribute, text)
	}
	return isOn, nil
}

// patterns is a list of patterns for mount IDs, in which * matches any text.
type patterns []*regexp.Regexp

func parsePatterns(list string) (all patterns) {
	for item := range strings.FieldsFuncSeq(strings.ToValidUTF8(list, "*"), func(r rune) bool { return strings.ContainsRune(";,\n", r) }) {
		if item = strings.TrimSpace(item); item != "" {
			all = append(all, regexp.MustCompile(`(?s)^`+strings.ReplaceAll(regexp.QuoteMeta(path.Clean(item)), `\*`, `.*`)+`$`))
		}
	}
	return all
}

// match reports whether a pattern matches BuildKit's ID for a mount, or the ID as the user typed it. The Dockerfile
// frontend prefixes the typed ID with a namespace, usually empty, and a slash.
func (all patterns) match(id string) bool {
	_, typed, _ := strings.Cut(id, "/")
	return slices.ContainsFunc(all, func(p *regexp.Regexp) bool { return p.MatchString(path.Clean(id)) || p.MatchString(path.Clean(typed)) })
}
