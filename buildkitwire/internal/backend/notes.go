package backend

// A note is a line of text about one layer. It is the selector of a link between two records, so every type of cache
// stores it and stock ignores it. Notes are part of the stored format.

import (
	"fmt"

	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/internal/oci/manifests"
)

var (
	// NotesKey is the key of the record from which each note's link starts.
	NotesKey = digest.FromString("lazylayer layer notes v1")
	// NoteRecord is the digest of the record at which a note's link ends.
	NoteRecord = digest.FromString("lazylayer layer notes v1 record")
)

const originalNote, startNote = "original %s %s %d %s", "start %s %s"

// OriginalNote describes an original that the cache does not store.
func OriginalNote(original ocispec.Descriptor) string {
	return fmt.Sprintf(originalNote, manifests.DiffID(original), original.Digest, original.Size, original.MediaType)
}

// StartNote gives the digest of the start of a layer's tar.
func StartNote(diffID, start digest.Digest) string { return fmt.Sprintf(startNote, diffID, start) }

// Notes are a cache's notes, by diff ID.
type Notes struct {
	Originals map[digest.Digest]ocispec.Descriptor
	Starts    map[digest.Digest]digest.Digest
}

// ParseNotes skips the lines that it does not understand.
func ParseNotes(lines []string) Notes {
	notes := Notes{map[digest.Digest]ocispec.Descriptor{}, map[digest.Digest]digest.Digest{}}
	for _, line := range lines {
		var diffID, start digest.Digest
		if _, err := fmt.Sscanf(line, startNote, &diffID, &start); err == nil && start.Validate() == nil {
			notes.Starts[diffID] = start
		}
		var original ocispec.Descriptor
		_, err := fmt.Sscanf(line, originalNote, &diffID, &original.Digest, &original.Size, &original.MediaType)
		if err == nil && original.Digest.Validate() == nil && original.Size > 0 && CanBeOriginal(original) {
			original.Annotations = map[string]string{labels.LabelUncompressed: diffID.String()}
			notes.Originals[diffID] = original
		}
	}
	return notes
}
