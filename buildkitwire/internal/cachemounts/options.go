package cachemounts

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/docker/go-units"
	controlapi "github.com/moby/buildkit/api/services/control"
)

// These are the cache attributes for cache mounts.
const (
	switchAttribute  = "cache-mounts"
	includeAttribute = "cache-mounts-include"
	excludeAttribute = "cache-mounts-exclude"
	maxSizeAttribute = "cache-mounts-max-size"
	trimAttribute    = "cache-mounts-trim"
	extractAttribute = "cache-mounts-extract"
)

var (
	exportAttributes = []string{switchAttribute, includeAttribute, excludeAttribute, maxSizeAttribute, trimAttribute}
	importAttributes = []string{switchAttribute, extractAttribute}
)

// MeantForMounts matches a name that may be a mistyped setting for cache mounts, and no attribute of stock's.
var MeantForMounts = regexp.MustCompile(`(?i)mount|exc?lu|^\W*cache`)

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
	include, trim patterns
	exclude       exclusion
	maxSize       int64
	// trimsCargo is set by default. cargo's directory of outputs is recognized by its files, and not by its ID.
	trimsCargo bool
}

func (o *ExportOptions) wants(id string, targets []string) bool {
	return (len(o.include) == 0 || o.include.match(id)) && !o.exclude.match(id, targets)
}

func (o *ExportOptions) wantsAll() bool { return len(o.include)+len(o.exclude.patterns) == 0 }

// ParseExport parses an export's attributes. It returns nil if the export should not include cache mounts.
func (m *Manager) ParseExport(attrs map[string]string) (*ExportOptions, error) {
	if err := checkNames(attrs, "a cache export", exportAttributes); err != nil {
		return nil, err
	}
	isOn, err := parseSwitch(attrs, m.Defaults.Export)
	if err != nil {
		return nil, err
	}
	o := &ExportOptions{
		include: parsePatterns(attrs[includeAttribute]), trim: parsePatterns(defaultTrim), maxSize: defaultMaxSize,
		trimsCargo: true,
		exclude:    parseExclusion(attrs[excludeAttribute] + ";" + m.Defaults.Exclude),
	}
	if text, isSet := attrs[includeAttribute]; isSet && len(o.include) == 0 { // probably an unset shell variable
		return nil, fmt.Errorf("%s=%q names no cache mount", includeAttribute, text)
	}
	if text, isSet := attrs[trimAttribute]; isSet {
		o.trim, o.trimsCargo = parsePatterns(text), false
	}
	if text, isSet := attrs[maxSizeAttribute]; isSet {
		o.maxSize, err = units.RAMInBytes(strings.TrimSpace(text))
		if err != nil || o.maxSize < minMaxSize {
			return nil, fmt.Errorf("%s=%q is not a size of %s or more, such as 2GiB",
				maxSizeAttribute, text, units.BytesSize(minMaxSize))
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
	if err := checkNames(attrs, "a cache import", importAttributes); err != nil {
		return importOptions{}, err
	}
	isOn, err := parseSwitch(attrs, true)
	return importOptions{isOn, parsePatterns(attrs[extractAttribute])}, err
}

// checkNames rejects mistyped and misplaced attributes, because either could export a mount that was meant to be
// excluded.
func checkNames(attrs map[string]string, place string, allowed []string) error {
	for key := range attrs {
		if MeantForMounts.MatchString(key) && !slices.Contains(allowed, key) {
			return fmt.Errorf("on %s, the attribute %.100q is not one of %s", place, key, strings.Join(allowed, ", "))
		}
	}
	return nil
}

// ofMountsOnly is narrower than MeantForMounts, because a frontend has options such as cache-from.
var ofMountsOnly = regexp.MustCompile(`(?i)^[^:.]*cache[-_ ]?mount`)

// checkOtherOptions rejects our attributes on an output or as an option of the frontend.
func checkOtherOptions(request *controlapi.SolveRequest) error {
	all := []map[string]string{request.GetFrontendAttrs()}
	for _, output := range request.GetExporters() {
		all = append(all, output.GetAttrs())
	}
	for _, attrs := range all {
		for key := range attrs {
			if ofMountsOnly.MatchString(key) {
				return fmt.Errorf("the option %.100q belongs on a cache export or import", key)
			}
		}
	}
	return nil
}

func parseSwitch(attrs map[string]string, fallback bool) (bool, error) {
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
