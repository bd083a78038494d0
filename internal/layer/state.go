package layer

import (
	"cmp"
	"slices"

	"github.com/opencontainers/go-digest"
)

// State is how a layer is served. Users see it as its "way".
type State string

// The states. A layer starts as Unused, and usually goes from Lazy through Local to Native.
const (
	// Unused has been asked about, but no step has needed its files.
	Unused State = "unused"
	// Lazy is mounted, and its chunks are fetched as they are read.
	Lazy State = "lazy"
	// Streamed is mounted from a tar that was downloaded whole.
	Streamed State = "streamed"
	// Local is mounted, and needs its source no more.
	Local State = "local"
	// Native was mounted, and is now a directory.
	Native State = "native"
	// Extracted is a directory that BuildKit made, as stock does.
	Extracted State = "extracted"
)

// mountedState is the state in which a layer that FUSE serves begins.
func (l Layer) mountedState() State {
	if l.IsLazy() {
		return Lazy
	}
	return Streamed
}

// The methods below are all the changes of state. One that lists no states applies in
// any, because a prune or another chain can start a blob's life again.

// Accepted records that a snapshot was made for FUSE to serve. whyNotLazy goes with a streamed layer.
func (t *Table) Accepted(l Layer, whyNotLazy string) {
	t.change(l.Blob, l.Size(), l.mountedState(), cmp.Or(whyNotLazy, "it has an index"))
}

// Mounted records a layer that an earlier run of the daemon accepted.
func (t *Table) Mounted(l Layer) {
	t.change(l.Blob, l.Size(), l.mountedState(), "it was so before this daemon started", Unused)
}

// Declined records why a layer is left for BuildKit to extract. A size of zero is unknown.
func (t *Table) Declined(blob digest.Digest, size int64, reason string) {
	t.change(blob, size, Extracted, reason)
}

// ExtractedByBuildKit records an extraction. A layer that was declined keeps that reason.
func (t *Table) ExtractedByBuildKit(blob digest.Digest, size int64) {
	t.mu.Lock()
	reason := "BuildKit did not offer it for mounting"
	if !t.report.Lazy {
		reason = "lazy layers are off"
	}
	t.mu.Unlock()
	t.change(blob, size, Extracted, reason, Unused, Lazy, Streamed, Local, Native)
}

// FetchedToItsEnd records that all of a lazy layer is on this machine.
func (t *Table) FetchedToItsEnd(l Layer) {
	t.change(l.Blob, l.Size(), Local, "a long step ran on it, so the rest was fetched")
}

// ReplacedByDirectory records that a layer has left FUSE.
func (t *Table) ReplacedByDirectory(l Layer) {
	t.change(l.Blob, l.Size(), Native, "it was extracted while the daemon was idle")
}

// InCacheMount records a blob that is no step's layer, but what is said. It counts for no state's total.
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
