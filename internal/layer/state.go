package layer

import (
	"cmp"
	"slices"

	"github.com/opencontainers/go-digest"
)

// State is how a layer is served. Users see it as its "way".
type State string

// The states. A layer starts as Unused, and usually goes from Lazy through Downloaded to Native.
const (
	// Unused means that the layer has been asked about, but no step has needed its files.
	Unused State = "unused"
	// Lazy means that the layer is mounted, and its chunks are fetched as they are read.
	Lazy State = "lazy"
	// Streamed means that the layer is mounted from a tar that was downloaded whole.
	Streamed State = "streamed"
	// Downloaded means that the layer is mounted and fully downloaded, so it no longer needs its source.
	Downloaded State = "local"
	// Native means that the layer was mounted, and has since been replaced by a directory.
	Native State = "native"
	// Extracted means that BuildKit extracted the layer to a directory, as stock does.
	Extracted State = "extracted"
)

// mountedState returns the initial state of a layer that FUSE serves.
func (l Layer) mountedState() State {
	if l.IsLazy() {
		return Lazy
	}
	return Streamed
}

// The methods below are the only state changes. A change that lists no previous states applies in any state,
// because a prune or another chain can restart a blob's life cycle.

// Accepted records that a snapshot was made for FUSE to serve. For a streamed layer, whyNotLazy gives the reason.
func (t *Table) Accepted(l Layer, whyNotLazy string) {
	t.change(l.Blob, l.Size(), l.mountedState(), cmp.Or(whyNotLazy, "it has an index"))
}

// Mounted records a layer that an earlier run of the daemon accepted.
func (t *Table) Mounted(l Layer) {
	t.change(l.Blob, l.Size(), l.mountedState(), "it was so before this daemon started", Unused)
}

// Declined records why a layer is left for BuildKit to extract. size is zero if it is unknown.
func (t *Table) Declined(blob digest.Digest, size int64, reason string) {
	t.change(blob, size, Extracted, reason)
}

// ExtractedByBuildKit records an extraction. A layer that was declined keeps the reason why it was declined.
func (t *Table) ExtractedByBuildKit(blob digest.Digest, size int64) {
	t.mu.Lock()
	reason := "BuildKit did not offer it for mounting"
	if !t.report.Lazy {
		reason = "lazy layers are off"
	}
	t.mu.Unlock()
	t.change(blob, size, Extracted, reason, Unused, Lazy, Streamed, Downloaded, Native)
}

// FetchedToItsEnd records that a lazy layer is fully downloaded.
func (t *Table) FetchedToItsEnd(l Layer) {
	t.change(l.Blob, l.Size(), Downloaded, "a long step ran on it, so the rest was fetched")
}

// ReplacedByDirectory records that an extracted directory has replaced a layer's FUSE mount.
func (t *Table) ReplacedByDirectory(l Layer) {
	t.change(l.Blob, l.Size(), Native, "it was extracted while the daemon was idle")
}

// InCacheMount records a blob that belongs to a cache mount and is not a step's layer. what describes the blob.
// The blob is not counted in Report.Entered.
func (t *Table) InCacheMount(blob digest.Digest, size int64, state State, what string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	status := t.statusOf(blob)
	status.Size, status.State, status.Reason = size, state, "it is "+what
}

func (t *Table) change(blob digest.Digest, size int64, to State, reason string, onlyFrom ...State) {
	t.mu.Lock()
	defer t.mu.Unlock()
	status := t.statusOf(blob)
	status.Size = max(status.Size, size)
	if len(onlyFrom) > 0 && !slices.Contains(onlyFrom, status.State) {
		return
	}
	if status.State != to {
		t.report.Entered[to]++
	}
	status.State, status.Reason = to, reason
}
