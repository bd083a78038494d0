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

	"github.com/containerd/containerd/v2/core/content"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// maxUnwanted is how long builds keep re-exporting a mount that none of their steps uses.
const maxUnwanted = 14 * 24 * time.Hour

// Record is a cache record to export. It has no inputs, and its result is one blob.
type Record struct {
	Key digest.Digest
	ocispec.Descriptor
	Provider content.InfoReaderProvider
	// Check returns an error if the blob is no longer available.
	Check func(context.Context) error
}

// Export holds the records that one cache export needs for a build's cache mounts.
type Export struct {
	Records []Record

	build  *Build
	mounts []exported
}

// exported is a mount that this build has just saved, or that it passes on unchanged from an import.
type exported struct {
	storedmount.Saved
	passedOnFrom string
}

// Export saves the cache mounts of the build that ctx belongs to. A mount that cannot be saved is left out, with a
// warning.
func (m *Manager) Export(ctx context.Context, options *ExportOptions) *Export {
	b := Of(builds.Exporting(ctx))
	if unread := b.unreadImport(); unread != nil && options.wantsAll() {
		return b.passOnUnread(ctx, unread)
	}
	e := &Export{build: b, mounts: b.fitting(ctx, b.collect(ctx, options), options.maxSize)}
	if len(e.mounts) == 0 {
		return e
	}
	slices.SortFunc(e.mounts, func(a, b exported) int {
		return cmp.Or(strings.Compare(a.ID, b.ID), strings.Compare(a.String(), b.String()))
	})
	var all []storedmount.Stored
	for _, mount := range e.mounts {
		all = append(all, mount.Stored)
		for _, blob := range mount.Blobs() {
			e.add(storedmount.BlobKey(blob.Digest), blob, mount.New[blob.Digest])
		}
	}
	table, stored, err := storedmount.NewTable(all)
	if err != nil {
		e.Failed(ctx, err)
		return &Export{}
	}
	e.add(storedmount.TableKey, table, bytes.NewReader(stored))
	e.Records[len(e.Records)-1].Annotations[manifests.CacheMountAnnotation] = storedmount.TableRole
	return e
}

// passOnUnread exports exactly the mounts of an import whose table is out of reach, so that they are not replaced.
func (b *Build) passOnUnread(ctx context.Context, from *importedCache) *Export {
	warn(ctx, []*Build{b}, "the cache mounts in "+from.name+" are passed on, and this build's are not exported", from.failure())
	e := &Export{build: b}
	e.add(storedmount.TableKey, storedmount.BlobOf(from.table), nil)
	e.Records[0].Annotations[manifests.CacheMountAnnotation] = storedmount.TableRole
	for blob := range from.Blobs() {
		if desc, location, ok := from.Find(ctx, storedmount.BlobKey(blob)); ok {
			b.register(desc, location)
			e.add(storedmount.BlobKey(blob), storedmount.BlobOf(desc), nil)
		}
	}
	return e
}

// add adds a record for a blob. made is the blob's content, or nil if the blob was imported.
func (e *Export) add(key digest.Digest, blob storedmount.Blob, made io.ReaderAt) {
	if slices.ContainsFunc(e.Records, func(r Record) bool { return r.Key == key }) {
		return
	}
	record := Record{key, blob.Descriptor(), madeBlob{made, blob}, func(context.Context) error { return nil }}
	if made == nil {
		imported := e.build.manager.Blobs.CopyAt(record.Descriptor, nil)
		record.Provider, record.Check = imported, imported.Check
	}
	e.Records = append(e.Records, record)
}

// madeBlob is the content provider for a blob that this build has made.
type madeBlob struct {
	data io.ReaderAt
	blob storedmount.Blob
}

func (b madeBlob) Info(context.Context, digest.Digest) (content.Info, error) {
	return content.Info{Digest: b.blob.Digest, Size: b.blob.Size}, nil
}

func (b madeBlob) ReaderAt(context.Context, ocispec.Descriptor) (content.ReaderAt, error) {
	return madeReader{io.NewSectionReader(b.data, 0, b.blob.Size)}, nil
}

type madeReader struct{ *io.SectionReader }

func (madeReader) Close() error { return nil }

// IsMadeHere tells an exporter that it need not verify the blob's digest.
func (madeReader) IsMadeHere() bool { return true }

// collect saves the mounts that the build's steps have opened, and passes on the other mounts from the
// build's imports.
func (b *Build) collect(ctx context.Context, options *ExportOptions) (all []exported) {
	targets, today := b.manager.targetsOf(b), time.Now().UTC().Truncate(24*time.Hour)
	imported := map[storedmount.Name]candidate{}
	for _, c := range b.candidates(ctx) {
		c.Targets = union(c.Targets, targets[c.ID])
		isExpired := targets[c.ID] == nil && today.Sub(c.Wanted) > maxUnwanted
		if _, ok := imported[c.Name]; ok || isExpired || !options.wants(c.ID, c.Targets) {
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
			saved, err := b.save(ctx, m, name, imported[name].Stored, options)
			if err != nil && !errors.Is(err, errNothingToSave) {
				warn(ctx, []*Build{b}, "cache mount "+name.String()+" is not exported", err)
			}
			mu.Lock()
			defer mu.Unlock()
			// If the mount has outgrown its size limit, drop the imported copy too. Otherwise later builds would
			// always start from that copy, and the mount would never start over from empty.
			if settled[name] = err == nil || errors.Is(err, storedmount.ErrTooLarge); err == nil && saved.Files > len(name.Blank().Children) {
				all = append(all, exported{Saved: saved})
			}
		})
	}
	saves.Wait()
	for name, c := range imported {
		if !settled[name] {
			all = append(all, exported{storedmount.Saved{Stored: c.Stored}, c.cache.name})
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
func (b *Build) fitting(ctx context.Context, all []exported, maxSize int64) (fitting []exported) {
	slices.SortFunc(all, func(a, b exported) int {
		return cmp.Or(b.Used.Compare(a.Used), strings.Compare(a.String(), b.String()))
	})
	room := maxSize
	for _, mount := range all {
		if mount.Size <= room && len(fitting) < storedmount.MaxMounts {
			fitting, room = append(fitting, mount), room-mount.Size
			continue
		}
		warn(ctx, []*Build{b}, "cache mount "+mount.String()+" is not exported", fmt.Errorf(
			"with those that were used since, it is past %s=%s, or past %d mounts", maxSizeAttribute, size(maxSize), storedmount.MaxMounts))
	}
	return fitting
}

// Failed warns that the cache is written without any cache mounts.
func (e *Export) Failed(ctx context.Context, cause error) {
	warn(ctx, []*Build{e.build}, "the cache is exported without its cache mounts", cause)
}

// Succeeded reports on each mount after the cache is written. lost has an error for each blob that the cache lacks.
func (e *Export) Succeeded(ctx context.Context, lost map[digest.Digest]error) {
	for _, mount := range e.mounts {
		var sent int64
		var loss error
		for _, blob := range mount.Blobs() {
			if loss = cmp.Or(loss, lost[blob.Digest]); mount.New[blob.Digest] != nil {
				sent += blob.Size
			}
		}
		if loss != nil {
			warn(ctx, []*Build{e.build}, "cache mount "+mount.String()+" is not exported", loss)
			continue
		}
		e.build.change(mount.Name, func(r *report) {
			r.Files, r.Size, r.Exported, r.SentBytes = mount.Files, mount.Size, true, r.SentBytes+sent
			r.From = cmp.Or(r.From, mount.passedOnFrom)
		})
		line := fmt.Sprintf("cache mount %s: %s, %s fetched, %s sent", mount, usage(mount.Stored), size(e.build.fetchedFor(mount.Name)), size(sent))
		if mount.passedOnFrom != "" {
			line = fmt.Sprintf("cache mount %s: %s, passed on from %s", mount, usage(mount.Stored), mount.passedOnFrom)
		} else if mount.Trimmed > 0 {
			line += fmt.Sprintf("; %s leaves out the %d that were used least recently", maxSizeAttribute, mount.Trimmed)
		}
		builds.Tell(ctx, line)
	}
}
