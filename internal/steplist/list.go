// Package steplist is the stored description of the build that exported a cache. A later build compares itself with
// the list to explain a miss, and `lazylayerd inspect` uses it to name layers. docs/format.md specifies the format.
//
// The list holds no instruction's text, and must not help anyone to work out a build argument. Never add a field that
// is computed from a single argument's value: even a hash would let a reader try out guesses for that argument alone.
//
// A list comes from whoever can push to the cache. It decides only what is printed, and never whether a step is a hit.
package steplist

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
)

// Hash is a short fingerprint. The empty Hash means "unknown".
type Hash string

// HashOf returns the fingerprint of a sequence of strings.
func HashOf[Text ~string](parts ...Text) Hash {
	sum := sha256.New()
	for _, part := range parts {
		fmt.Fprintf(sum, "%d:%s", len(part), part)
	}
	return Hash(base64.RawURLEncoding.EncodeToString(sum.Sum(nil)[:9]))
}

// HashOfChain identifies a stack of layers by their diff IDs, which stay the same when a cache is converted.
func HashOfChain(diffIDs []digest.Digest) Hash { return HashOf(identity.ChainID(diffIDs)) }

// Kind says what a step does.
type Kind string

// The kinds of steps. The first four have no inputs.
const (
	Image    Kind = "image"
	Context  Kind = "context" // a directory that the client sends
	Git      Kind = "git"
	Download Kind = "download"
	Run      Kind = "run"
	File     Kind = "file"  // COPY, ADD or WORKDIR
	Merge    Kind = "merge" // stacks the layers of its inputs, as for COPY --link
	Other    Kind = "other"
)

// List describes one build.
type List struct {
	// IsMax is set for an export with mode=max.
	IsMax bool `json:"max,omitempty"`
	// BuildKit is the version that ran the build.
	BuildKit    string       `json:"buildkit"`
	Dockerfiles []Dockerfile `json:"dockerfiles,omitempty"`
	// Steps lists each step after all of its inputs.
	Steps []Step `json:"steps"`
}

// Dockerfile lets a later build tell whether the file has changed, and whether only one ARG or ENV line has.
type Dockerfile struct {
	Whole Hash `json:"whole"`
	// Without has, for each ARG and ENV instruction, the hash of the whole file without that instruction.
	Without []Hash `json:"without,omitempty"`
	// Arguments has the names of the build arguments that the client gave.
	Arguments []string `json:"arguments,omitempty"`
	// Platforms is the list of target platforms that the client gave.
	Platforms string `json:"platforms,omitempty"`
}

// Step is one operation of the build.
type Step struct {
	Kind Kind `json:"kind"`
	// Stage and Number are the step's place in its Dockerfile. Number is 0 for a step that has no place.
	Stage  string `json:"stage,omitempty"`
	Number int    `json:"number,omitempty"`
	// Target is the platform that the progress puts before the stage, in a build for several platforms.
	Target string `json:"target,omitempty"`
	// Outline is the instruction's [Outline]. It is left out if the cache does not hold the step's layers.
	Outline string `json:"text,omitempty"`
	// Line is where the instruction starts in its Dockerfile. It is 0 in version 1.
	Line     int  `json:"line,omitempty"`
	TextHash Hash `json:"textHash,omitempty"`
	// Key stands for BuildKit's cache key of the step itself, without its inputs.
	Key      Hash   `json:"key"`
	Platform string `json:"platform,omitempty"`
	// Version is the start of an image's digest, or of a Git commit.
	Version string `json:"version,omitempty"`
	// Variables has the names in a RUN's environment. It is left out if the Dockerfile computes such a name.
	Variables []string `json:"variables,omitempty"`
	// Settings has hashes of USER, SHELL and WORKDIR, of the names that ARG and ENV define, and of a RUN's options.
	Settings map[string]Hash `json:"settings,omitempty"`
	Inputs   []Input         `json:"inputs,omitempty"`
	// Layers is the HashOfChain of the step's result. It is empty if the cache does not hold that result.
	Layers Hash `json:"layers,omitempty"`
}

// Input is another step whose result a step uses.
type Input struct {
	// Step is a position in List.Steps.
	Step int `json:"step"`
	// IsBase is set if the step's layer lies on top of this input's layers.
	IsBase bool `json:"base,omitempty"`
	// Content stands for BuildKit's checksum of the files that the step takes from a context or from Git.
	Content Hash   `json:"content,omitempty"`
	Files   *Files `json:"files,omitempty"`
}
