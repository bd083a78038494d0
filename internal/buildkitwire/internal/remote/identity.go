package remote

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/moby/buildkit/snapshot"
	"github.com/opencontainers/go-digest"
	"github.com/sirupsen/logrus"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/chunked"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/mountserver"
	"github.com/lazylayer/lazylayer/internal/buildkitwire/internal/snapshotter"
)

// Before each use of a lazy snapshot, BuildKit labels it with the layer that it expects.
// A user who expects the same index gets the same files. For any other, the layer is
// first downloaded and proved to be what the snapshot's name says. A snapshot that is
// named after its index has only the first kind of user.

var errPoisoned = errors.New("it is not the layer that its cache or image said it was: remove it with `buildctl prune --all`")

// checkUser looks at the labels that an Update sets. One that only clears labels is no use.
func (s *Snapshotter) checkUser(ctx context.Context, stored snapshots.Info, labels map[string]string, fieldpaths []string) error {
	set := map[string]string{}
	for _, field := range fieldpaths {
		if key, ok := strings.CutPrefix(field, "labels."); ok && strings.HasPrefix(key, "containerd.io/snapshot/") && labels[key] != "" {
			set[key] = labels[key]
		}
	}
	if len(set) == 0 && len(fieldpaths) > 0 {
		return nil
	}
	return s.checkClaim(ctx, stored, claimOf(set))
}

func (s *Snapshotter) checkClaim(ctx context.Context, stored snapshots.Info, c claim) error {
	layer, _ := snapshotter.LayerOf(stored)
	if !layer.IsLazy() || s.options.TrustDiffIDs {
		return nil
	}
	if c.tocDigest == "" && c.blob == layer.Blob { // BuildKit does not pass podman's annotations on
		listed, _ := s.origins.lookUp(ctx, c)
		announced, _ := chunked.RefOf(listed.Descriptor)
		c.tocDigest = announced.TOCDigest
	}
	if c.tocDigest == layer.Index.TOCDigest {
		s.origins.add(c.blob, c.reference)
		return nil
	}
	proof, _ := s.proofs.LoadOrStore(stored.Name, sync.OnceValue(func() error { return s.prove(stored, layer) }))
	err := proof()
	if err != nil && !errors.Is(err, errPoisoned) {
		s.proofs.Delete(stored.Name)
	}
	if err != nil {
		return fmt.Errorf("lazy layer %s is wanted under its diff ID: %w", layer.Blob, err)
	}
	return nil
}

func (s *Snapshotter) prove(stored snapshots.Info, layer mountserver.Layer) error {
	logrus.Infof("layer %s is downloaded, to prove its diff ID: a build wants it under that alone", layer.Blob)
	source := s.origins.Source(layer.Blob)
	opened, err := index.Open(fetch.ReaderAt(s.life, source), layer.Index)
	if err != nil {
		return err
	}
	blob, err := source.ReadRange(s.life, 0, layer.Index.BlobSize)
	if err != nil {
		return err
	}
	defer blob.Close()
	archive, diffID := index.Decompress(blob), digest.SHA256.Digester()
	defer archive.Close()
	err = opened.Check(io.TeeReader(archive, diffID.Hash()))
	if errors.Is(err, index.ErrCorrupt) || err == nil && checkName(stored.Name, stored.Parent, diffID.Digest(), layer.Index.TOCDigest) != nil {
		return errPoisoned
	}
	return err
}

// checkName makes sure that a snapshot's name is the chain ID of this diff ID on that
// parent. Newer BuildKit mixes a layer's toc.digest in, if it has one.
func checkName(name, parent string, diffID, tocDigest digest.Digest) error {
	if _, ok := chainIDOf(parent); !ok && parent != "" {
		return errors.New("the layer below it was built here")
	}
	if !isNamedAfter(name, parent, diffID) && !isNamedAfter(name, parent, diffID, tocDigest) {
		return errors.New("its diff ID does not give its snapshot's name")
	}
	return nil
}

func isNamedAfter(name, parent string, claims ...digest.Digest) bool {
	below, _ := chainIDOf(parent)
	want, ok := chainIDOf(name)
	return ok && want == snapshotter.ChainID(below, claims...)
}

// chainIDOf drops the namespace and the number that containerd puts before a name.
func chainIDOf(name string) (digest.Digest, bool) {
	if chainID, ok := snapshot.ParseLayerSnapshotID(path.Base(name)); ok {
		return chainID, true
	}
	return parseOrEmpty(path.Base(name))
}
