package cachemounts

// This file hooks into the calls through which BuildKit gives a cache mount to a step.

import (
	"context"

	ctdmount "github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/session"
	bksnapshot "github.com/moby/buildkit/snapshot"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// Created returns the ref to give to a step for a cache mount that BuildKit has just created.
func (m *Manager) Created(ctx context.Context, made cache.MutableRef, sessions session.Group) cache.MutableRef {
	return newRef{ref{made, m}, ctx, sessions}
}

// Opened returns the ref to give to a step for an existing cache mount.
func (m *Manager) Opened(found cache.MutableRef) cache.MutableRef { return ref{found, m} }

// newRef is a reference to a cache mount that BuildKit has just created.
type newRef struct {
	ref
	step     context.Context
	sessions session.Group
}

// SetString detects when BuildKit gives the mount its ID, and then starts filling the mount in the background, in
// parallel with the step's other mounts. It must not block, because BuildKit holds a lock for all cache mounts during
// this call.
func (r newRef) SetString(key, value, index string) error {
	if err := r.ref.SetString(key, value, index); err != nil || key != compat.CacheMountKey {
		return err
	}
	m := r.mounts.mountOf(r.MutableRef)
	m.isNew.Store(true)
	if users := r.mounts.buildsOf(r.sessions); len(users) > 0 {
		users[0].GoWith(r.step, func(ctx context.Context) { m.startEarly(ctx, r.sessions) })
	}
	return nil
}

// startEarly ignores errors, because the step tries again.
func (m *mount) startEarly(ctx context.Context, sessions session.Group) {
	if m.lock(ctx) != nil {
		return
	}
	defer m.unlock()
	if written, err := m.manager.Journal.Begin(m.record.ID()); err == nil {
		defer written()
		_ = m.startIfNew(ctx, sessions)
	}
}

type ref struct {
	cache.MutableRef
	mounts *Manager
}

func (r ref) Mount(ctx context.Context, readonly bool, sessions session.Group) (bksnapshot.Mountable, error) {
	stock, err := r.MutableRef.Mount(ctx, readonly, sessions)
	if err != nil {
		return nil, err
	}
	return mountable{stock, ctx, r.mounts.mountOf(r.MutableRef), sessions, readonly}, nil
}

type mountable struct {
	bksnapshot.Mountable
	step     context.Context
	mount    *mount
	sessions session.Group
	readonly bool
}

func (m mountable) Mount() ([]ctdmount.Mount, func() error, error) {
	lazyDir, release, err := m.mount.open(m.step, m.sessions, !m.readonly)
	if err != nil {
		return nil, nil, err
	}
	if lazyDir != "" {
		access := "rw"
		if m.readonly {
			access = "ro"
		}
		bind := ctdmount.Mount{Type: "bind", Source: lazyDir, Options: []string{access, "rbind"}}
		return []ctdmount.Mount{bind}, func() error { release(); return nil }, nil
	}
	mounts, releaseStock, err := m.Mountable.Mount()
	if err != nil {
		release()
		return nil, nil, err
	}
	return mounts, func() error {
		defer release()
		return releaseStock()
	}, nil
}
