package cachemounts

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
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

// Export saves the build's cache mounts, unless options is nil. A mount that cannot be saved is left out, with a warning.
func (b *Build) Export(ctx context.Context, options *ExportOptions, occasion Occasion) Export {
	e := Export{Occasion: occasion, build: b, options: options, targets: b.manager.targetsOf(b), emptied: map[storedmount.Name]digest.Digest{}}
	if options == nil {
		return e
	} else if from := b.unreadImport(); from != nil && options.wantsAll() && !occasion.Merges {
		var parts []ocispec.Descriptor
		for blob := range from.Blobs() {
			if desc, location, ok := from.Find(ctx, storedmount.BlobKey(blob)); ok {
				b.register(desc, location)
				parts = append(parts, desc)
			}
		}
		return b.PassOnUnread(ctx, from.name, from.table, parts, from.failure())
	}
	marks := b.marksOfSteps(ctx)
	imported := e.importedCopies(ctx, marks)
	settled := e.saveOpened(ctx, imported, marks)
	for name, copies := range imported {
		if !settled[name] {
			e.Mounts = append(e.Mounts, Exported{Saved: storedmount.Saved{Stored: copies[0].Stored}, passedOnFrom: copies[0].cache.name})
		}
	}
	for i, mount := range e.Mounts {
		if e.targets[mount.ID] != nil {
			e.Mounts[i].Wanted = time.Now().UTC().Truncate(time.Hour)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(marks)) {
		e.Unstored = append(e.Unstored, slices.DeleteFunc(marks[id], func(m mark) bool { return !b.isUnstored(m) || b.hasRun(m) })...)
	}
	return e
}

// PassOnUnread exports exactly the mounts of a cache whose table is out of reach, so that they are not replaced.
func (b *Build) PassOnUnread(ctx context.Context, from string, table ocispec.Descriptor, parts []ocispec.Descriptor, cause error) Export {
	warn(ctx, []*Build{b}, "the cache mounts in "+from+" are passed on, and this build's are not exported", cause)
	records := []Record{tableRecord(storedmount.BlobOf(table), nil)}
	for _, desc := range parts {
		records = append(records, Record{Key: storedmount.BlobKey(desc.Digest), Blob: storedmount.BlobOf(desc).Descriptor()})
	}
	return Export{Unread: records, build: b}
}

// importedCopies returns the copies that the export can pass on or build on, the best one first. Where exports can
// merge, other jobs' mounts are left out, so that one cache does not swallow another.
func (e *Export) importedCopies(ctx context.Context, marks map[string][]mark) map[storedmount.Name][]candidate {
	b, imported := e.build, map[storedmount.Name][]candidate{}
	all, job := b.candidates(ctx), b.Job().ID
	slices.SortStableFunc(all, func(x, y candidate) int { return missing(x, marks) - missing(y, marks) })
	for _, c := range all {
		c.Targets = union(c.Targets, e.targets[c.ID])
		hasNoStep := e.targets[c.ID] == nil
		if !e.options.wants(c.ID, c.Targets) || hasNoStep && e.CanMerge && c.Job != "" && c.Job != job {
			continue
		} else if hasNoStep && time.Since(c.LastUse()) > e.MaxAge {
			builds.Tell(ctx, fmt.Sprintf("cache mount %s is not passed on from %s: no build has used it within max-age", c.Name, c.cache.name))
		} else if err := c.register(ctx); err != nil {
			warn(ctx, []*Build{b}, fmt.Sprintf("cache mount %s is not passed on from %s", c.Name, c.cache.name), err)
		} else {
			imported[c.Name] = append(imported[c.Name], c)
		}
	}
	return imported
}

func missing(c candidate, marks map[string][]mark) int {
	return len(marks[c.ID]) - c.Writers.Count(marks[c.ID]...)
}

// saveOpened saves the mounts that the build's steps have opened. It returns the names for which no imported copy is needed.
func (e *Export) saveOpened(ctx context.Context, imported map[storedmount.Name][]candidate, marks map[string][]mark) map[storedmount.Name]bool {
	b, settled := e.build, map[storedmount.Name]bool{}
	ran := func(id string) []mark {
		return slices.DeleteFunc(slices.Clone(marks[id]), func(m mark) bool { return !b.hasRun(m) })
	}
	local, nameless := b.mountsToSave(ctx, func(id string) bool { return e.options.wants(id, e.targets[id]) })
	for _, id := range nameless {
		e.Unstored = append(e.Unstored, ran(id)...)
	}
	for name, m := range local {
		var earlier storedmount.Stored
		for i, c := range imported[name] {
			if i == 0 || c.Listing.Digest == m.notes().Origin {
				earlier = c.Stored
			}
		}
		request := newSaveRequest(m, name, earlier, e.options)
		saved, err := e.save(ctx, request, marks[name.ID])
		// If the mount has outgrown its size limit, drop the imported copy too. Otherwise later builds would always start
		// from that copy, and the mount would never start over from empty.
		isTooLarge, isBlank := errors.Is(err, storedmount.ErrTooLarge), err == nil && name.IsBlank(saved.Files)
		settled[name] = err == nil || isTooLarge
		if isBlank || isTooLarge {
			e.emptied[name] = request.origin
		}
		if isBlank || isTooLarge && request.origin == "" || errors.Is(err, errNoRoomToPack) {
			e.Unstored = append(e.Unstored, ran(name.ID)...)
		}
		switch {
		case isBlank:
			b.reportLosses(ctx, saved)
		case err == nil:
			e.Mounts = append(e.Mounts, Exported{Saved: saved, Ran: ran(name.ID), request: request})
		case !errors.Is(err, errNothingToSave):
			b.warnNotExported(ctx, name, err)
		}
	}
	return settled
}

// save also says whose copy it is. marks are those of the build's steps that have the mount.
func (e *Export) save(ctx context.Context, request saveRequest, marks []mark) (saved storedmount.Saved, err error) {
	b := e.build
	if e.HasFailed {
		err = b.checkAfterFailure(ctx, request.mount)
	}
	if err == nil {
		saved, err = b.save(ctx, request)
	}
	if saved.Writers == nil && !e.HasFailed { // from now on they are known
		saved.Writers = storedmount.Writers{}.With(marks...)
	}
	saved.Writers = saved.Writers.With(slices.DeleteFunc(slices.Clone(marks), func(m mark) bool { return saved.Writers.Count(m) == 0 })...)
	saved.Job, saved.Commands = b.Job().ID, b.commands()[request.name.ID]
	return saved, err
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
