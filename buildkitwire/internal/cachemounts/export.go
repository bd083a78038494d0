package cachemounts

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

const day = 24 * time.Hour

// Record is a cache record to export. It has no inputs, and its result is one blob.
type Record struct {
	Key  digest.Digest
	Blob ocispec.Descriptor
	// Made is the blob's content, or nil if the blob was imported.
	Made io.ReaderAt
}

// Occasion describes one cache export.
type Occasion struct {
	// CanMerge is set for a kind of export that can add to what its name holds, and Merges if this one does.
	CanMerge, Merges bool
	HasFailed        bool
	// MaxAge is how long an imported mount is passed on although the builds have no step for it.
	MaxAge time.Duration
}

// Export holds a build's cache mounts for one cache export.
type Export struct {
	Occasion
	// Mounts has, once [Export.Merged] has returned it, the most valuable mount first. Those that are written also need the
	// record from [TableOf].
	Mounts []Exported
	// Unread has, in place of Mounts, the records of a cache whose table is out of reach.
	Unread []Record
	// Unstored is for [sharedcache.Summary].
	Unstored []mark

	build   *Build
	options *ExportOptions // nil if the export has no mounts of its own
	targets map[string][]string
	// emptied has the listings of the stored copies that go although nothing takes their place.
	emptied   map[storedmount.Name]digest.Digest
	unfitting []loss
}

// Exported is a mount that this build has just saved, that it passes on unchanged from an import, or that the cache holds.
type Exported struct {
	storedmount.Saved
	IsHeld bool
	// IsSpare is set for a held copy that a failed build replaces. It stays if the build's own copy is not written.
	IsSpare bool
	// Ran has the marks of this build's steps that have run with the mount.
	Ran          []mark
	passedOnFrom string
	request      saveRequest
}

// Records returns the records that make a cache keep the mount's blobs.
func (e Exported) Records() (all []Record) {
	for _, blob := range e.Blobs() {
		all = append(all, Record{storedmount.BlobKey(blob.Digest), blob.Descriptor(), e.New[blob.Digest]})
	}
	return all
}

// TableOf returns the record that lists a cache's mounts.
func TableOf(mounts []Exported) (Record, error) {
	var all []storedmount.Stored
	for _, mount := range mounts {
		all = append(all, mount.Stored)
	}
	slices.SortFunc(all, func(a, b storedmount.Stored) int {
		return cmp.Or(strings.Compare(a.ID, b.ID), strings.Compare(a.String(), b.String()), b.Used.Compare(a.Used))
	})
	table, text, err := storedmount.NewTable(all)
	return tableRecord(table, bytes.NewReader(text)), err
}

func tableRecord(table storedmount.Blob, made io.ReaderAt) Record {
	desc := table.Descriptor()
	desc.Annotations[manifests.CacheMountAnnotation] = storedmount.TableRole
	return Record{storedmount.TableKey, desc, made}
}

func (b *Build) warnNotExported(ctx context.Context, name storedmount.Name, cause error) {
	warn(ctx, []*Build{b}, "cache mount "+name.String()+" is not exported", cause)
}

// Repack saves again, in smaller packs, each mount of which the server has refused a pack. It reports whether there was one.
func (e Export) Repack(ctx context.Context, isRefused func(digest.Digest) bool) (hasChanged bool) {
	for i, mount := range e.Mounts {
		request, smallest := mount.request, int64(storedmount.DefaultPackSize)
		for _, pack := range mount.Packs {
			if isRefused(pack.Digest) {
				request.refused, smallest = append(slices.Clip(request.refused), pack.Digest), min(smallest, pack.Size)
			}
		}
		request.packSize = max(min(request.packSize, smallest)/2, storedmount.MinPackSize)
		if len(request.refused) == len(mount.request.refused) || request.mount == nil ||
			request.packSize >= min(smallest, mount.request.packSize) {
			continue
		}
		builds.Tell(ctx, fmt.Sprintf("cache mount %s is packed again in parts of %s, since the server has refused %s",
			mount, size(request.packSize), size(smallest)))
		if saved, err := e.build.save(ctx, request); err == nil { // otherwise the refusal is reported
			saved.Wanted, saved.Writers, saved.Job, saved.Commands = mount.Wanted, mount.Writers, mount.Job, mount.Commands
			e.Mounts[i], hasChanged = Exported{Saved: saved, Ran: mount.Ran, request: request}, true
		}
	}
	return hasChanged
}

// Report reports on the build's own mounts after the cache is written. losses says, for each of Mounts, why the cache lacks it.
func (e Export) Report(ctx context.Context, losses []error) {
	for _, lost := range e.unfitting {
		e.build.warnNotExported(ctx, lost.name, lost.cause)
	}
	if len(losses) > 0 && !e.Mounts[0].IsHeld && !slices.ContainsFunc(losses, func(loss error) bool { return loss == nil }) {
		warn(ctx, []*Build{e.build}, "the cache is exported without its cache mounts", losses[0])
		return
	}
	for i, mount := range e.Mounts {
		switch {
		case mount.IsHeld:
		case losses[i] != nil:
			e.build.warnNotExported(ctx, mount.Name, losses[i])
		default:
			e.build.noteExported(ctx, mount)
		}
	}
}

func (b *Build) noteExported(ctx context.Context, mount Exported) {
	var sent, fetched int64
	for _, record := range mount.Records() {
		if record.Made != nil {
			sent += record.Blob.Size
		}
	}
	costs := b.manager.Table.Costs()
	b.change(mount.Name, func(r *report) {
		r.Files, r.Size, r.Exported, r.SentBytes = mount.Files, mount.Size, true, r.SentBytes+sent
		r.From, fetched = cmp.Or(r.From, mount.passedOnFrom), b.costOf(r, costs).Bytes
	})
	outcome := fmt.Sprintf("%s fetched, %s sent", size(fetched), size(sent))
	if mount.passedOnFrom != "" {
		outcome = "passed on from " + mount.passedOnFrom
	} else {
		b.reportLosses(ctx, mount.Saved)
		_ = mount.request.mount.changeNotes(func(n *notes) { n.Origin = mount.Listing.Digest }) // or that copy stays until it is old
	}
	builds.Tell(ctx, fmt.Sprintf("cache mount %s: %s, %s", mount, contentsOf(mount.Stored), outcome))
}

// reportLosses says which files a saved mount lacks.
func (b *Build) reportLosses(ctx context.Context, saved storedmount.Saved) {
	lose := func(count int) string {
		return fmt.Sprintf("cache mount %s is exported without %s", saved.Name, countOfFiles(count))
	}
	if saved.Expired > 0 {
		builds.Tell(ctx, fmt.Sprintf("%s that no step has used for %d days", lose(saved.Expired), maxUnread/day))
	}
	if saved.Unfinished > 0 {
		builds.Tell(ctx, lose(saved.Unfinished)+" that another build's step is writing")
	}
	if saved.Trimmed > 0 {
		warn(ctx, []*Build{b}, lose(saved.Trimmed), fmt.Errorf("%s leaves out what was used least recently", maxSizeAttribute))
	}
	warnOfDamage(ctx, []*Build{b}, saved.Name, saved.Damage)
}
