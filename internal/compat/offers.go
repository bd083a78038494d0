package compat

import (
	"cmp"
	"path"
	"slices"
	"strings"

	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/opencontainers/go-digest"
)

// SnapshotterName is the only name under which BuildKit offers a snapshotter layers to mount.
//
// An offer is a Prepare with the label containerd.io/snapshot.ref. They come lowest layer
// first. ErrAlreadyExists accepts one. After any other error, BuildKit extracts that layer and all above it.
const SnapshotterName = "stargz"

// RemoteLabel tells BuildKit that a snapshot depends on its source. BuildKit then sends [Hints]
// in an Update before each use, and takes the record for lazy even if its blob is stored.
const RemoteLabel = "containerd.io/snapshot/remote"

const hintPrefix = "containerd.io/snapshot/remote/stargz."

// IsOfferKey tells BuildKit's offers from those of containerd. No annotation can forge a key.
func IsOfferKey(key string) bool { return strings.HasPrefix(path.Base(key), "tmp-") }

// Hints is what BuildKit's labels say of a layer. Any part may be missing.
type Hints struct {
	// Reference names the image or the cache in a registry.
	Reference string
	Blob      digest.Digest
	TOCDigest digest.Digest
	// Above lists the blobs that will be offered next, as far as a label has room.
	Above []digest.Digest
	// Sessions are those whose credentials reach the blob, sorted.
	Sessions []string
}

// HintsIn reads the labels of a Prepare or an Update.
func HintsIn(labels map[string]string) Hints {
	return Hints{
		Reference: hint(labels, hintPrefix+"reference"),
		Blob:      ValidDigest(hint(labels, hintPrefix+"digest")),
		TOCDigest: ValidDigest(hint(labels, estargz.TOCJSONDigestAnnotation)),
		Above:     BlobsAbove(labels[hintPrefix+"layers"]),
		Sessions:  suffixed(labels, hintPrefix+"session"),
	}
}

// HintLabels are what a handler needs for BuildKit to send Hints of one layer.
func HintLabels(reference string, blob, tocDigest digest.Digest) map[string]string {
	return map[string]string{hintPrefix + "reference": reference, hintPrefix + "digest": blob.String(), estargz.TOCJSONDigestAnnotation: tocDigest.String()}
}

// hint prefers the exact key. That one is BuildKit's own, and hides those that a manifest's annotations can add.
func hint(labels map[string]string, key string) string {
	return cmp.Or(labels[key], cmp.Or(suffixed(labels, key)...))
}

// suffixed returns the values of a key that BuildKit has ended in an ID.
func suffixed(labels map[string]string, key string) (values []string) {
	for candidate, value := range labels {
		if strings.HasPrefix(candidate, key+".") && value != "" {
			values = append(values, value)
		}
	}
	slices.Sort(values)
	return values
}

// BlobsAbove reads a label that lists a layer's blob, and then those above it.
func BlobsAbove(list string) (above []digest.Digest) {
	for _, listed := range strings.Split(list, ",")[1:] {
		if blob := ValidDigest(listed); blob != "" {
			above = append(above, blob)
		}
	}
	return above
}

// ValidDigest is empty for a label that is no digest.
func ValidDigest(text string) digest.Digest {
	parsed, err := digest.Parse(text)
	if err != nil {
		return ""
	}
	return parsed
}
