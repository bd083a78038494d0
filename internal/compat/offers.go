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
// An offer is a Prepare call with the label containerd.io/snapshot.ref. Offers come lowest layer first. Returning
// ErrAlreadyExists accepts the offer. After any other error, BuildKit extracts that layer and all layers above it.
const SnapshotterName = "stargz"

// RemoteLabel tells BuildKit that a snapshot depends on its source. BuildKit then sends [Hints] in an Update before
// each use, and treats the record as lazy even if its blob is stored.
const RemoteLabel = "containerd.io/snapshot/remote"

const hintPrefix = "containerd.io/snapshot/remote/stargz."

// IsOfferKey reports whether an offer comes from BuildKit rather than containerd. No annotation can forge a key.
func IsOfferKey(key string) bool { return strings.HasPrefix(path.Base(key), "tmp-") }

// Hints is what BuildKit's labels say of a layer. Any part may be missing.
type Hints struct {
	// Reference names the image or the cache in a registry.
	Reference string
	Blob      digest.Digest
	TOCDigest digest.Digest
	// Above lists the blobs that will be offered next, as many as fit in a label.
	Above []digest.Digest
	// Sessions lists, in sorted order, the sessions whose credentials give access to the blob.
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

// HintLabels returns the labels that a handler needs so that BuildKit sends Hints for its layer.
func HintLabels(reference string, blob, tocDigest digest.Digest) map[string]string {
	return map[string]string{
		hintPrefix + "reference": reference, hintPrefix + "digest": blob.String(),
		estargz.TOCJSONDigestAnnotation: tocDigest.String(),
	}
}

// hint returns a label's value. It prefers the exact key, which BuildKit sets itself, over the suffixed keys that a
// manifest's annotations can add.
func hint(labels map[string]string, key string) string {
	return cmp.Or(labels[key], cmp.Or(suffixed(labels, key)...))
}

// suffixed returns the values of the labels whose name is key plus an ID that BuildKit has appended.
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

// ValidDigest parses a digest, and returns "" if text is not a valid digest.
func ValidDigest(text string) digest.Digest {
	parsed, err := digest.Parse(text)
	if err != nil {
		return ""
	}
	return parsed
}
