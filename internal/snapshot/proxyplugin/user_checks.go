package proxyplugin

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/layer"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/snapshot"
)

// Before each use of a lazy snapshot, BuildKit labels it with the layer that the build expects. A build that expects
// the same index gets the same files, so it needs no further check. For any other build, the layer is first
// downloaded and verified against the snapshot's name. That never happens for a snapshot that is named after its
// index, because all its users expect that index.

var errPoisoned = errors.New("it is not the layer that its cache or image said it was: remove it with `buildctl prune --all`")

// checkUser checks the layer that an Update's labels say the client expects. An Update that only clears labels is not
// a use of the snapshot, so it is not checked.
func (s *Snapshotter) checkUser(ctx context.Context, stored snapshots.Info, labels map[string]string, fieldpaths []string) error {
	set := map[string]string{}
	for _, field := range fieldpaths {
		key := strings.TrimPrefix(field, "labels.")
		if strings.HasPrefix(field, "labels.containerd.io/snapshot/") && labels[key] != "" {
			set[key] = labels[key]
		}
	}
	if len(set) == 0 && len(fieldpaths) > 0 {
		return nil
	}
	return s.checkClaim(ctx, stored, claimOf(set))
}

func (s *Snapshotter) checkClaim(ctx context.Context, stored snapshots.Info, c claim) error {
	l, _ := snapshot.LayerOf(stored)
	if !l.IsLazy() || s.options.TrustDiffIDs {
		return nil
	}
	if c.tocDigest == "" && c.blob == l.Blob { // BuildKit does not pass podman's annotations on
		listed, _ := s.origins.lookUp(ctx, c)
		announced, _ := chunked.RefOf(listed.Descriptor)
		c.tocDigest = announced.TOCDigest
	}
	if c.tocDigest == l.Index.TOCDigest {
		s.origins.add(ocispec.Descriptor{Digest: c.blob}, c.reference)
		return nil
	}
	verify, _ := s.verified.LoadOrStore(stored.Name, sync.OnceValue(func() error { return s.verifyDiffID(stored, l) }))
	err := verify()
	if err != nil && !errors.Is(err, errPoisoned) {
		s.verified.Delete(stored.Name)
	}
	if err != nil {
		return fmt.Errorf("lazy layer %s is wanted under its diff ID: %w", l.Blob, err)
	}
	return nil
}

func (s *Snapshotter) verifyDiffID(stored snapshots.Info, l layer.Layer) error {
	logrus.Infof("layer %s is downloaded, to verifyDiffID its diff ID: a build wants it under that alone", l.Blob)
	source := s.origins.Source(l.Blob)
	opened, err := index.OpenAny(fetch.ReaderAt(s.background, source), l.Index)
	if err != nil {
		return err
	}
	blob, err := source.ReadRange(s.background, 0, l.Size())
	if err != nil {
		return err
	}
	defer blob.Close()
	archive, diffID := index.Decompress(blob), digest.SHA256.Digester()
	defer archive.Close()
	err = opened.Check(io.TeeReader(archive, diffID.Hash()))
	matches := snapshot.MatchesDiffID(stored.Name, stored.Parent, diffID.Digest(), l.Index.TOCDigest)
	if errors.Is(err, index.ErrCorrupt) || err == nil && !matches {
		return errPoisoned
	}
	return err
}
