package compat

import (
	"context"
	"errors"
	"strings"

	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/errdefs"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/metadata"
	"github.com/opencontainers/go-digest"
)

// A record has a flat lease under its own ID, and may have a second for the other compressions of its blob.
const (
	flatLeaseLabel      = "containerd.io/gc.flat"
	variantsLeaseSuffix = "-variants"
)

// HoldBlob keeps a blob in the store for as long as BuildKit keeps a record.
func HoldBlob(ctx context.Context, manager leases.Manager, record cache.RefMetadata, blob digest.Digest) error {
	return manager.AddResource(ctx, leases.Lease{ID: record.ID()}, contentResource(blob))
}

// HeldBlobs returns those that go with a record, its own among them.
func HeldBlobs(ctx context.Context, manager leases.Manager, record Record) (blobs []digest.Digest) {
	resources, _ := manager.ListResources(ctx, leases.Lease{ID: record.ID}) // it may just have been pruned
	for _, resource := range resources {
		if blob := digest.Digest(resource.ID); resource == contentResource(blob) {
			blobs = append(blobs, blob)
		}
	}
	return blobs
}

func holdVariant(ctx context.Context, manager leases.Manager, record cache.RefMetadata, blob digest.Digest) error {
	lease := leases.Lease{ID: record.ID() + variantsLeaseSuffix}
	if _, err := manager.Create(ctx, leases.WithID(lease.ID)); err != nil && !errdefs.IsAlreadyExists(err) {
		return err
	}
	return manager.AddResource(ctx, lease, contentResource(blob))
}

func contentResource(blob digest.Digest) leases.Resource {
	return leases.Resource{ID: blob.String(), Type: "content"}
}

// DropOrphanedLeases lets go of snapshots and blobs that no prune could reach. BuildKit
// makes a record's lease before the record, and may be killed between the two.
func DropOrphanedLeases(ctx context.Context, manager leases.Manager, records *metadata.Store) error {
	held, err := manager.List(ctx)
	for _, lease := range held {
		id, ofVariants := strings.CutSuffix(lease.ID, variantsLeaseSuffix)
		if _, hasRecord := records.Get(id); !hasRecord && (ofVariants || lease.Labels[flatLeaseLabel] != "") {
			err = errors.Join(err, manager.Delete(ctx, lease))
		}
	}
	return err
}
