package compat_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/klauspost/compress/zstd"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/contenthash"
	bksnapshot "github.com/moby/buildkit/snapshot"
	"github.com/moby/buildkit/util/compression"
	"github.com/moby/buildkit/util/leaseutil"
	"github.com/moby/sys/mountinfo"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// step returns an empty layer, as a step leaves it.
func (l *lab) step(parent cache.ImmutableRef) cache.ImmutableRef {
	ref := must(must(l.worker.CacheMgr.New(l.Context(), parent, nil))(l.T).Commit(l.Context()))(l.T)
	require.NoError(l, ref.Finalize(l.Context()))
	return ref
}

// givingUp makes BuildKit's overlay differ fail.
type givingUp struct{ compression.Type }

func (givingUp) NeedsComputeDiffBySelf(compression.Config) bool { return false }

func (givingUp) Compress(context.Context, compression.Config) (compression.Compressor, compression.Finalizer) {
	return func(io.Writer, string) (io.WriteCloser, error) { return nil, errors.New("given up") }, nil
}

func TestAssumeTheWorkersDifferCanSupplyARecordsBlob(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	ref := l.step(l.used(l.layers(1)))
	ctx, release, err := leaseutil.WithLease(t.Context(), l.worker.LeaseManager())
	require.NoError(t, err)
	archive := harness.Tar(harness.File("only in the supplied blob", 0o644, nil))
	blob := zstd.EncodeTo(nil, archive)
	desc := ocispec.Descriptor{MediaType: ocispec.MediaTypeImageLayerZstd, Digest: digest.FromBytes(blob), Size: int64(len(blob))}
	diffID := map[string]string{labels.LabelUncompressed: digest.FromBytes(archive).String()}
	require.NoError(t, content.WriteBlob(ctx, l.worker.ContentStore(), "supplied", bytes.NewReader(blob), desc, content.WithLabels(diffID)))
	l.supplied = map[string]ocispec.Descriptor{ref.ID(): desc}

	layers := must(ref.GetRemotes(ctx, true, as(givingUp{compression.Zstd}), false, nil))(t)[0].Descriptors
	require.Equal(t, desc.Digest, layers[1].Digest)
	require.Equal(t, digest.FromBytes(archive), diffIDOf(layers[1]))
	require.Equal(t, desc.Digest, compat.BlobOf(ref))
	require.NoError(t, release(ctx))
	require.True(t, l.isStored(desc.Digest), "the record must keep it")
}

func TestAssumeAContentKeyComesFromRecordsThatAreGiven(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	base := l.used(l.layers(1))
	keyOf := func(ref cache.ImmutableRef) digest.Digest {
		return must(contenthash.Checksum(t.Context(), ref, "/file0", contenthash.ChecksumOpts{}, nil))(t)
	}
	toldOf := func(filler byte) cache.ImmutableRef {
		ref, digests := l.step(base), compat.FileDigests{}
		hash := must(compat.NewFileHash(unix.S_IFREG|0o644, 0, 0, fileSize, ""))(t)
		hash.Write(bytes.Repeat([]byte{filler}, fileSize))
		digests.Add("/file0", 0o644, "", digest.NewDigest(digest.SHA256, hash))
		require.NoError(t, digests.Store(ref))
		return ref
	}
	require.Equal(t, keyOf(base), keyOf(toldOf(1)))
	require.NotEqual(t, keyOf(base), keyOf(toldOf(2)), "BuildKit has read the file itself")
}

func TestAssumeAnOverlayIsVolatileWithThatOptionBehindItsWorkDir(t *testing.T) {
	l := newLab(t, "overlayfs", 0)
	active := must(l.worker.CacheMgr.New(t.Context(), l.used(l.layers(1)), nil))(t)
	mounts, release, err := must(l.options.Snapshotter.Mounts(t.Context(), active.ID()))(t).Mount()
	require.NoError(t, err)
	defer func() { require.NoError(t, release()) }()
	mounts[0].Options[slices.IndexFunc(mounts[0].Options, func(option string) bool { return strings.HasPrefix(option, "workdir=") })] += compat.VolatileAfterWorkDir
	mounter := bksnapshot.LocalMounterWithMounts(mounts)
	root := must(mounter.Mount())(t)
	defer func() { require.NoError(t, mounter.Unmount()) }()
	require.Contains(t, must(mountinfo.GetMounts(mountinfo.SingleEntryFilter(root)))(t)[0].VFSOptions, "volatile")
}
