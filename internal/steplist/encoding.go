package steplist

import (
	"bytes"
	"compress/flate"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	cachetypes "github.com/moby/buildkit/cache/remotecache/v1/types"
	"github.com/opencontainers/go-digest"
)

// A cache's config holds the list as the selector of a link between two records that no step ever asks for.
// The list therefore arrives with the config, on every backend, and needs no request of its own.
var (
	// AnchorKey is the key of the record at which the link starts.
	AnchorKey = digest.FromString("lazylayer step list v1")
	// RecordDigest is the digest of the record that has the link as its only input.
	RecordDigest = digest.FromString("lazylayer step list v1 record")
)

const (
	// MaxEncodedSize bounds what a list adds to a cache's config, which every import fetches.
	MaxEncodedSize = 32 << 10
	maxDecodedSize = 1 << 20
	maxObjects     = 10_000
	// maxNames bounds the names of one step's variables, and those of all arguments. Comparing them takes quadratic time.
	maxNames = 2000
)

// Encode returns at most room bytes of text. To fit, it leaves out the hashes of files, starting with the largest set.
// It returns "" if the list does not fit even then.
func (l List) Encode(room int) string {
	var withFiles []*Input
	l.Steps = slices.Clone(l.Steps)
	for i := range l.Steps {
		l.Steps[i].Inputs = slices.Clone(l.Steps[i].Inputs)
		for j, input := range l.Steps[i].Inputs {
			if input.Files != nil {
				withFiles = append(withFiles, &l.Steps[i].Inputs[j])
			}
		}
	}
	slices.SortStableFunc(withFiles, func(a, b *Input) int { return b.Files.size() - a.Files.size() })
	for room = min(room, MaxEncodedSize); ; {
		text, isReadable := l.encode()
		if isReadable && len(text) <= room {
			return text
		} else if len(withFiles) == 0 {
			return ""
		}
		for excess := max(len(text)-room, 1); excess > 0 && len(withFiles) > 0; withFiles = withFiles[1:] {
			excess -= base64.RawURLEncoding.EncodedLen(withFiles[0].Files.size())
			withFiles[0].Files = nil
		}
	}
}

// encode also reports whether the list is within the limits of Decode.
func (l List) encode() (text string, isReadable bool) {
	document, _ := json.Marshal(l) // no field can fail
	var compressed bytes.Buffer
	writer, _ := flate.NewWriter(&compressed, flate.DefaultCompression)
	_, _ = writer.Write(document) // writing to a buffer cannot fail
	_ = writer.Close()
	return base64.RawURLEncoding.EncodeToString(compressed.Bytes()), isWithinLimits(document) && !l.hasTooManyNames()
}

func (l List) hasTooManyNames() bool {
	var arguments int
	for _, file := range l.Dockerfiles {
		arguments += len(file.Arguments) + len(file.Without)
	}
	return arguments > maxNames || slices.ContainsFunc(l.Steps, func(step Step) bool { return len(step.Variables) > maxNames })
}

// isWithinLimits bounds the memory that decoding takes. An array of steps can also hold null in place of an object.
func isWithinLimits(document []byte) bool {
	objects := bytes.Count(document, []byte("{")) + bytes.Count(document, []byte("null"))
	return len(document) <= maxDecodedSize && objects <= maxObjects
}

// SelectorsIn returns the places in a cache's config that hold encoded lists.
func SelectorsIn(config *cachetypes.CacheConfig) (selectors []*string) {
	for _, record := range config.Records {
		if record.Digest == RecordDigest && len(record.Inputs) == 1 && len(record.Inputs[0]) == 1 {
			selectors = append(selectors, &record.Inputs[0][0].Selector)
		}
	}
	return selectors
}

// Reencode keeps a list of version 1 from passing on its instructions' text. It returns "" for a damaged list.
func Reencode(text string) string {
	list, err := Decode(text)
	if err != nil {
		return ""
	}
	return list.Encode(MaxEncodedSize)
}

// Decode reads what Encode wrote. In the result, every input refers to an earlier step.
func Decode(text string) (*List, error) {
	if len(text) > MaxEncodedSize {
		return nil, fmt.Errorf("the step list has %d bytes, and the limit is %d", len(text), MaxEncodedSize)
	}
	var list List
	inflated := flate.NewReader(base64.NewDecoder(base64.RawURLEncoding, strings.NewReader(text)))
	document, err := io.ReadAll(io.LimitReader(inflated, maxDecodedSize+1))
	if err == nil && !isWithinLimits(document) {
		return nil, fmt.Errorf("the step list is over the limit of %d bytes or %d JSON objects", maxDecodedSize, maxObjects)
	} else if err == nil {
		err = json.Unmarshal(document, &list)
	}
	if err != nil {
		return nil, fmt.Errorf("the step list is damaged: %w", err)
	} else if list.hasTooManyNames() {
		return nil, fmt.Errorf("the step list is over the limit of %d variables", maxNames)
	}
	for i, step := range list.Steps {
		list.Steps[i].Outline = Outline(step.Outline) // version 1 has the instruction's text here
		for _, input := range step.Inputs {
			if input.Step < 0 || input.Step >= i || input.Files != nil && !input.Files.isValid() {
				return nil, errors.New("the step list is damaged: a step has an invalid input")
			}
		}
	}
	return &list, nil
}
