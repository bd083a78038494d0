package cachemounts

// Go updates the time of each cache entry that it uses, so only a hash can show that the content is unchanged.
// Hashing starts as soon as a step releases the mount, and so overlaps with the rest of the build before the export.

import (
	"context"
	"slices"

	"github.com/lazylayer/lazylayer/internal/storedmount"
)

// hashing is a background task that runs without the mount's lock. It must be stopped before a step can write to the
// mount.
type hashing struct {
	stop   context.CancelFunc
	done   chan struct{}
	hashes storedmount.Hashes
}

// startHashing starts hashing the mount's touched files. It does so only if the mount has been stored before and one
// of the builds will export it.
func (m *mount) startHashing(users []*Build) {
	name, below, known := m.name.Load(), m.seed, m.known
	if name == nil || below == nil && len(known) == 0 {
		return
	}
	i := slices.IndexFunc(users, func(b *Build) bool { return b.exportsMount(m) })
	if i < 0 {
		return
	}
	ctx, stop := context.WithCancel(users[i].Context())
	h := &hashing{stop, make(chan struct{}), m.stopHashing()}
	m.hashing = h
	users[i].Go(func(context.Context) {
		defer close(h.done)
		dir, err := m.directory(ctx)
		if err != nil || dir.isEmpty() {
			return
		}
		if root, _, err := dir.scan(ctx, *name, below); err == nil { // the export reports any error
			h.hashes = storedmount.HashTouched(ctx, root, known, h.hashes)
		}
	})
}

// stopHashing returns what has been hashed so far.
func (m *mount) stopHashing() storedmount.Hashes {
	if m.hashing == nil {
		return nil
	}
	m.hashing.stop()
	<-m.hashing.done
	return m.hashing.hashes
}
