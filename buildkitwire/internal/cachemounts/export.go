package cachemounts

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// maxUnwanted is how long builds keep re-exporting a mount that none of their steps uses.
const maxUnwanted = 14 * day

const day = 24 * time.Hour

// Record is a cache record to export. It has no inputs, and its result is one blob.
type Record struct {
	Key  digest.Digest
	Blob ocispec.Descriptor
	// Made is the blob's content, or nil if the blob was imported.
	Made io.ReaderAt
}

// Export holds a build's cache mounts for one cache export.
type Export struct {
	// Mounts has the most recently used mount first. Those that are written also need the record from [TableOf].
	Mounts []Exported
	// Unread has, in place of Mounts, the records of an import whose table is out of reach.
	Unread []Record

	build *Build
}

// Exported is a mount that this build has just saved, or that it passes on unchanged from an import.
type Exported struct {
	storedmount.Saved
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
		return cmp.Or(strings.Compare(a.ID, b.ID), strings.Compare(a.String(), b.String()))
	})
	table, text, err := storedmount.NewTable(all)
	return tableRecord(table, bytes.NewReader(text)), err
}

func tableRecord(table storedmount.Blob, made io.ReaderAt) Record {
	desc := table.Descriptor()
	desc.Annotations[manifests.CacheMountAnnotation] = storedmount.TableRole
	return Record{storedmount.TableKey, desc, made}
}

// Export saves the build's cache mounts. A mount that cannot be saved is left out, with a warning.
func (b *Build) Export(ctx context.Context, options *ExportOptions) Export {
	if unread := b.unreadImport(); unread != nil && options.wantsAll() {
		return Export{Unread: b.passOnUnread(ctx, unread)}
	}
	return Export{Mounts: b.fitting(ctx, b.collect(ctx, options), options.maxSize), build: b}
}

// passOnUnread exports exactly the mounts of an import whose table is out of reach, so that they are not replaced.
func (b *Build) passOnUnread(ctx context.Context, from *importedCache) []Record {
	warn(ctx, []*Build{b}, "the cache mounts in "+from.name+" are passed on, and this build's are not exported", from.failure())
	records := []Record{tableRecord(storedmount.BlobOf(from.table), nil)}
	for blob := range from.Blobs() {
		if desc, location, ok := from.Find(ctx, storedmount.BlobKey(blob)); ok {
			b.register(desc, location)
			records = append(records, Record{Key: storedmount.BlobKey(blob), Blob: storedmount.BlobOf(desc).Descriptor()})
		}
	}
	return records
}

// collect saves the mounts that the build's steps have opened, and passes on the other mounts from the
// build's imports.
func (b *Build) collect(ctx context.Context, options *ExportOptions) (all []Exported) {
	targets, today := b.manager.targetsOf(b), time.Now().UTC().Truncate(day)
	imported := map[storedmount.Name]candidate{}
	for _, c := range b.candidates(ctx) {
		c.Targets = union(c.Targets, targets[c.ID])
		if _, ok := imported[c.Name]; ok || !options.wants(c.ID, c.Targets) {
			continue
		} else if targets[c.ID] == nil && today.Sub(c.Wanted) > maxUnwanted {
			builds.Tell(ctx, fmt.Sprintf("cache mount %s is not passed on from %s: no build has had a step with it for %d days",
				c.Name, c.cache.name, maxUnwanted/day))
			continue
		} else if err := c.register(ctx); err != nil {
			warn(ctx, []*Build{b}, fmt.Sprintf("cache mount %s is not passed on from %s", c.Name, c.cache.name), err)
			continue
		}
		imported[c.Name] = c
	}
	local := b.mountsToSave(ctx, func(id string) bool { return options.wants(id, targets[id]) })

	var mu sync.Mutex
	var saves sync.WaitGroup
	settled := map[storedmount.Name]bool{}
	for name, m := range local {
		saves.Go(func() {
			request := newSaveRequest(m, name, imported[name].Stored, options)
			saved, err := b.save(ctx, request)
			if err != nil && !errors.Is(err, errNothingToSave) {
				b.warnNotExported(ctx, name, err)
			}
			mu.Lock()
			defer mu.Unlock()
			// If the mount has outgrown its size limit, drop the imported copy too. Otherwise later builds would
			// always start from that copy, and the mount would never start over from empty.
			settled[name] = err == nil || errors.Is(err, storedmount.ErrTooLarge)
			if err == nil && name.IsBlank(saved.Files) {
				b.reportLosses(ctx, saved)
			} else if err == nil {
				all = append(all, Exported{Saved: saved, request: request})
			}
		})
	}
	saves.Wait()
	for name, c := range imported {
		if !settled[name] {
			all = append(all, Exported{Saved: storedmount.Saved{Stored: c.Stored}, passedOnFrom: c.cache.name})
		}
	}
	for i := range all {
		if targets[all[i].ID] != nil {
			all[i].Wanted = today
		}
	}
	return all
}

// fitting leaves out the least recently used mounts, so that the rest are within the limits on size and count.
func (b *Build) fitting(ctx context.Context, all []Exported, maxSize int64) (fitting []Exported) {
	slices.SortFunc(all, func(a, b Exported) int {
		return cmp.Or(b.Used.Compare(a.Used), strings.Compare(a.String(), b.String()))
	})
	room := maxSize
	for _, mount := range all {
		if mount.Size <= room && len(fitting) < storedmount.MaxMounts {
			fitting, room = append(fitting, mount), room-mount.Size
			continue
		}
		cause := fmt.Errorf("more recently used mounts leave no room for it within %s=%s", maxSizeAttribute, size(maxSize))
		if mount.Size <= room {
			cause = fmt.Errorf("a cache holds only the %d mounts that were used most recently", storedmount.MaxMounts)
		}
		b.warnNotExported(ctx, mount.Name, cause)
	}
	return fitting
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
			saved.Wanted = mount.Wanted
			e.Mounts[i], hasChanged = Exported{Saved: saved, request: request}, true
		}
	}
	return hasChanged
}

// Report reports on each mount after the cache is written. losses says, for each of Mounts, why the cache lacks it.
func (e Export) Report(ctx context.Context, losses []error) {
	if len(losses) > 0 && !slices.ContainsFunc(losses, func(loss error) bool { return loss == nil }) {
		warn(ctx, []*Build{e.build}, "the cache is exported without its cache mounts", losses[0])
		return
	}
	for i, mount := range e.Mounts {
		if losses[i] != nil {
			e.build.warnNotExported(ctx, mount.Name, losses[i])
		} else {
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
