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

// A record has a flat lease with the record's ID, and may have a second lease for the other compressions of its blob.
const (
	flatLeaseLabel      = "containerd.io/gc.flat"
	variantsLeaseSuffix = "-variants"
)

// HoldBlob keeps a blob in the store for as long as BuildKit keeps a record.
func HoldBlob(ctx context.Context, manager leases.Manager, record cache.RefMetadata, blob digest.Digest) error {
	return manager.AddResource(ctx, leases.Lease{ID: record.ID()}, contentResource(blob))
}

// HeldBlobs returns the blobs that a record's lease holds, including the record's own blob.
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

// DropOrphanedLeases deletes leases that have no record, because no prune would free their snapshots and blobs.
// BuildKit creates a record's lease before the record, and may be killed in between.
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
