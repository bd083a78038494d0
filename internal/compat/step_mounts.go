package compat

// This file finds the records and snapshots behind a step's mounts. See TestAssumeAStepsMountsLeadToTheirSnapshots.

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"strings"

	"github.com/containerd/containerd/v2/core/mount"
	resourcestypes "github.com/moby/buildkit/executor/resources/types"
	bksnapshot "github.com/moby/buildkit/snapshot"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/metadata"
	"github.com/moby/buildkit/executor"
	"github.com/moby/buildkit/session"
	"github.com/opencontainers/go-digest"
)

// Container has the arguments of an executor's Run.
type Container struct {
	ID string
	// Mounts has the root first.
	Mounts  []executor.Mount
	Process executor.ProcessInfo
	Started chan<- struct{}
}

// IsInteractive is true for a container that a client talks to. It cannot be started twice.
func (c Container) IsInteractive() bool { return c.Started != nil || c.Process.Stdin != nil }

// Start runs a container to its end.
type Start func(context.Context, Container) (resourcestypes.Recorder, error)

// StartWith returns an executor's Run as a Start.
func StartWith(e executor.Executor) Start {
	return func(ctx context.Context, c Container) (resourcestypes.Recorder, error) {
		return e.Run(ctx, c.ID, c.Mounts[0], c.Mounts[1:], c.Process, c.Started)
	}
}

// MountHook gets the mounts that a snapshot has returned, and returns those to use instead. released may be nil.
type MountHook func([]mount.Mount) (_ []mount.Mount, released func(), _ error)

// WithMountHook passes the result of each Mount call through hook.
func WithMountHook(stock bksnapshot.Mountable, hook MountHook) bksnapshot.Mountable {
	return hookedMountable{stock, hook}
}

type hookedMountable struct {
	bksnapshot.Mountable
	hook MountHook
}

func (m hookedMountable) Mount() ([]mount.Mount, func() error, error) {
	mounts, release, err := m.Mountable.Mount()
	if err != nil {
		return nil, nil, err
	}
	if release == nil {
		release = func() error { return nil }
	}
	mounts, released, err := m.hook(mounts)
	if err != nil {
		return nil, nil, errors.Join(err, release())
	} else if released == nil {
		return mounts, release, nil
	}
	return mounts, func() error {
		released()
		return release()
	}, nil
}

// RefOf returns the record behind one of a step's mounts, and the step's sessions. The record is nil for a secret, an
// SSH socket or a tmpfs.
func RefOf(m executor.Mount) (cache.Ref, session.Group) {
	mountable, _ := privateField[cache.Mountable](reflect.ValueOf(m.Src))
	sessions, _ := privateField[session.Group](reflect.ValueOf(m.Src))
	ref, _ := mountable.(cache.Ref)
	return ref, sessions
}

// FinalSnapshotOf returns the name that a record's snapshot has once something is built on it.
func FinalSnapshotOf(record cache.RefMetadata) string {
	return cmp.Or(record.GetString(snapshotKey), record.ID())
}

// SnapshotTree answers questions about a worker's snapshots, by their names.
type SnapshotTree struct {
	Records   *metadata.Store
	Snapshots interface {
		Stat(ctx context.Context, name string) (snapshots.Info, error)
	}
}

// Ancestry returns the snapshot and those below it, lowest first.
func (t SnapshotTree) Ancestry(ctx context.Context, name string) []string {
	if name == "" {
		return nil
	}
	return append(t.Ancestry(ctx, t.parentOf(ctx, name)), name)
}

// parentOf asks the records first, because a step's result gets its snapshot only when something is built on it.
func (t SnapshotTree) parentOf(ctx context.Context, name string) string {
	if item, ok := t.Records.Get(name); ok {
		if parent, ok := t.Records.Get(stored[string](item, parentKey)); ok {
			return cmp.Or(stored[string](parent, snapshotKey), parent.ID())
		}
	}
	info, _ := t.Snapshots.Stat(ctx, name)
	return info.Parent
}

// HasOnlyCopies is true for a source, such as a git checkout, and for the result of a file operation. It is false if a
// command may have written one of the snapshot's files.
func (t SnapshotTree) HasOnlyCopies(name string) bool {
	item, ok := t.Records.Get(name)
	if !ok || item.Get(mergeParentsKey) != nil || item.Get(upperDiffKey) != nil {
		return false
	}
	description := stored[string](item, "cache.description")
	return description != "" && !strings.Contains(description, " from exec ")
}

// DiffID is empty for a merge, and for a step's result that has not been compressed yet.
func (t SnapshotTree) DiffID(ctx context.Context, name string) digest.Digest {
	if item, ok := t.Records.Get(name); ok {
		return stored[digest.Digest](item, diffIDKey)
	}
	if records, _ := RecordsOf(ctx, t.Records, name); len(records) > 0 {
		return digest.Digest(records[0].Layer.Annotations[labels.LabelUncompressed])
	}
	return ""
}
