package exporter

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
)

const day = 24 * time.Hour

// sharing says how a zstd:chunked export treats what its name holds.
type sharing struct {
	merges, onFailure bool
	// maxAge and maxSize limit what is kept from other builds. The texts are for messages.
	maxAge            time.Duration
	maxSize           int64
	ageText, sizeText string
}

func parseSharing(attrs map[string]string) (s sharing, err error) {
	if s.merges, err = backend.BoolAttribute(attrs, "merge", true); err != nil {
		return s, err
	}
	if s.onFailure, err = backend.BoolAttribute(attrs, "on-failure", true); err != nil {
		return s, err
	}
	textOf := func(key, fallback string) string {
		if text, isSet := attrs[key]; isSet {
			return strings.TrimSpace(text)
		}
		return fallback
	}
	s.ageText, s.sizeText = textOf("max-age", "14d"), textOf("max-size", "50GiB")
	if s.maxAge, err = parseAge(strings.ToLower(s.ageText)); err != nil || s.maxAge < 0 {
		return s, fmt.Errorf("max-age=%.100q is not a duration such as 36h or 7d", s.ageText)
	}
	s.maxSize, err = units.RAMInBytes(s.sizeText)
	lacksUnit := strings.Trim(s.sizeText, "0123456789.") == "" && s.maxSize > 0 && s.maxSize < 1<<10
	if err != nil || s.maxSize < 0 || lacksUnit {
		return s, fmt.Errorf("max-size=%.100q is not a size such as 20GiB", s.sizeText)
	}
	return s, nil
}

// parseAge also takes a number of days.
func parseAge(text string) (time.Duration, error) {
	number, isDays := strings.CutSuffix(text, "d")
	if !isDays {
		return time.ParseDuration(text)
	}
	days, err := strconv.ParseUint(number, 10, 16)
	return time.Duration(days) * day, err
}
