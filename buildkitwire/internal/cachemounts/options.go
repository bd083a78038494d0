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

// The attributes of a cache. One list of them can serve both its import and its export.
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
	// defaultTrim has the caches whose tools do without any one file. Go's modules and cargo's do not.
	defaultTrim = "*go-build;*ccache;*.npm;/var/cache/apt"
)

// Defaults are the daemon's.
type Defaults struct {
	// Export is for an export that does not say.
	Export bool
	// Exclude is added to each export's own list.
	Exclude string
}

// ExportOptions are those of one export that asks for cache mounts.
type ExportOptions struct {
	include, exclude, trim patterns
	maxSize                int64
}

func (o *ExportOptions) wants(id string) bool {
	return (len(o.include) == 0 || o.include.match(id)) && !o.exclude.match(id)
}

// ParseExport returns nil for an export that is to have no cache mounts.
func (m *Manager) ParseExport(attrs map[string]string) (*ExportOptions, error) {
	isOn, err := parseSwitch(attrs, m.Defaults.Export)
	if err != nil {
		return nil, err
	}
	o := &ExportOptions{
		include: parsePatterns(attrs[includeAttribute]), exclude: parsePatterns(attrs[excludeAttribute] + ";" + m.Defaults.Exclude),
		trim: parsePatterns(defaultTrim), maxSize: defaultMaxSize,
	}
	if text, isSet := attrs[includeAttribute]; isSet && len(o.include) == 0 { // as from a variable that is not set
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

// parseSwitch also refuses a mistyped attribute, which could export what was meant to be excluded.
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

// patterns are IDs, in which * stands for any text.
type patterns []*regexp.Regexp

func parsePatterns(list string) (all patterns) {
	for item := range strings.FieldsFuncSeq(strings.ToValidUTF8(list, "*"), func(r rune) bool { return strings.ContainsRune(";,\n", r) }) {
		if item = strings.TrimSpace(item); item != "" {
			all = append(all, regexp.MustCompile(`(?s)^`+strings.ReplaceAll(regexp.QuoteMeta(path.Clean(item)), `\*`, `.*`)+`$`))
		}
	}
	return all
}

// match takes BuildKit's ID. A Dockerfile puts a namespace, usually empty, and a slash before the one that is typed.
func (all patterns) match(id string) bool {
	_, typed, _ := strings.Cut(id, "/")
	return slices.ContainsFunc(all, func(p *regexp.Regexp) bool { return p.MatchString(path.Clean(id)) || p.MatchString(path.Clean(typed)) })
}
