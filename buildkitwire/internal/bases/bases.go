// Package bases keeps a cache's copy of a base image from the builds that did not import that cache.
//
// A build may mount such a copy in place of the image, although only the cache says that the two have the same files.
// BuildKit shares results between builds, so each record that depends on the copy carries that claim. A build that does
// not import the copy has the claim checked before it uses the record, which costs the download that stock would have made.
package bases

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/moby/buildkit/cache"
	"github.com/moby/buildkit/cache/metadata"
	"github.com/moby/buildkit/util/flightcontrol"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/builds"
	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/blobs"
	"github.com/lazylayer/lazylayer/internal/oci/chunked"
	"github.com/lazylayer/lazylayer/internal/oci/manifests"
	"github.com/lazylayer/lazylayer/internal/util/syncmap"
)

// claimsKey and claimFormat are part of the stored state. A record has one claim on each line.
const (
	claimsKey   = "lazylayer.base-claims.v1"
	claimFormat = "%s %s %s %d"
)

// claim says that a blob and its index hold the tar with a diff ID.
type claim struct {
	diffID, blob, tocDigest digest.Digest
	size                    int64
}

func claimOf(desc ocispec.Descriptor) claim {
	ref, _ := chunked.RefOf(desc)
	return claim{manifests.DiffID(desc), desc.Digest, ref.TOCDigest, desc.Size}
}

func (c claim) String() string {
	return fmt.Sprintf(claimFormat, c.diffID, c.blob, c.tocDigest, c.size)
}

func parseClaim(line string) (c claim, err error) {
	_, err = fmt.Sscanf(line, claimFormat, &c.diffID, &c.blob, &c.tocDigest, &c.size)
	return c, err
}

func (c claim) isTrustedBy(b *builds.Build) bool {
	isSame := func(imported blobs.Copy) bool { return claimOf(imported.Descriptor) == c }
	return !b.IgnoresCaches() && slices.ContainsFunc(b.ImportedCopiesOf(c.diffID), isSame)
}

// IsTrusted reports whether a build takes a cache's word for what a blob holds.
func IsTrusted(b *builds.Build, desc ocispec.Descriptor) bool { return claimOf(desc).isTrustedBy(b) }

// Claims tracks and checks the claims of a worker's records.
type Claims struct {
	Store      content.Store
	Records    *metadata.Store
	Downloader blobs.Downloader
	Builds     *builds.Tracker

	checks flightcontrol.Group[struct{}]
	proved syncmap.Map[claim, struct{}]
}

// Add makes a record depend on a cache's copies of a base image's layers.
func Add(record cache.RefMetadata, copies []ocispec.Descriptor) error {
	var lines []string
	for _, desc := range copies {
		lines = append(lines, claimOf(desc).String())
	}
	return add(record, lines...)
}

// Inherit gives a record the claims of the records that it is made from, which may be nil.
func Inherit(record cache.RefMetadata, inputs ...cache.Ref) error {
	return add(record, linesOf(inputs)...)
}

func add(record cache.RefMetadata, texts ...string) error {
	known := record.GetString(claimsKey)
	if all := strings.Join(distinctLines(append(texts, known)), "\n"); all != known {
		return record.SetString(claimsKey, all, "")
	}
	return nil
}

func linesOf(records []cache.Ref) []string {
	var texts []string
	for _, record := range records {
		if record != nil {
			texts = append(texts, record.GetString(claimsKey))
		}
	}
	return distinctLines(texts)
}

func distinctLines(texts []string) []string {
	lines := strings.FieldsFunc(strings.Join(texts, "\n"), func(r rune) bool { return r == '\n' })
	slices.Sort(lines)
	return slices.Compact(lines)
}

// Confirm returns nil if the builds may use the records. Each claim must be true, or be made by a cache that all import.
func (c *Claims) Confirm(ctx context.Context, users []*builds.Build, records ...cache.Ref) error {
	var checks errgroup.Group
	for _, line := range linesOf(records) {
		checks.Go(func() error {
			claimed, err := parseClaim(line)
			if err == nil {
				err = c.confirm(ctx, users, claimed)
			}
			if err != nil {
				return fmt.Errorf("it depends on another cache's copy %s of a base image's layer: %w", claimed.blob, err)
			}
			return nil
		})
	}
	return checks.Wait()
}

func (c *Claims) confirm(ctx context.Context, users []*builds.Build, claimed claim) error {
	doubter := slices.IndexFunc(users, func(b *builds.Build) bool { return !claimed.isTrustedBy(b) })
	if _, isProved := c.proved.Load(claimed); isProved || doubter < 0 && len(users) > 0 {
		return nil
	}
	// The blob may come through another running build, as the layer's files would. Otherwise a user must reach it.
	if doubter >= 0 && !slices.ContainsFunc(c.Builds.All(), claimed.isTrustedBy) {
		blob := ocispec.Descriptor{Digest: claimed.blob, Size: claimed.size}
		if err := users[doubter].Reach(ctx, claimed.blob, blob); err != nil {
			return err
		}
	}
	done := progress.OneOff(ctx, "lazylayer: checking "+claimed.blob.String()+" against the base image")
	_, err := c.checks.Do(ctx, claimed.String(), func(ctx context.Context) (struct{}, error) {
		return struct{}{}, c.check(ctx, claimed)
	})
	if err == nil {
		c.proved.Store(claimed, struct{}{})
	}
	return done(err)
}

func (c *Claims) check(ctx context.Context, claimed claim) error {
	if err := c.Downloader.Download(ctx, claimed.blob, claimed.size, io.Discard); err != nil {
		return err
	}
	blob, err := c.Store.ReaderAt(ctx, ocispec.Descriptor{Digest: claimed.blob})
	if err != nil {
		return err
	}
	defer blob.Close()
	opened, err := index.OpenAny(blob, index.Ref{TOCDigest: claimed.tocDigest, BlobSize: claimed.size})
	if err != nil {
		return err
	}
	archive, diffID := index.Decompress(bufio.NewReader(content.NewReader(blob))), digest.SHA256.Digester()
	defer archive.Close()
	if err := opened.Check(io.TeeReader(archive, diffID.Hash())); err != nil {
		return err
	} else if _, err := io.Copy(diffID.Hash(), archive); err != nil {
		return err
	} else if diffID.Digest() != claimed.diffID {
		return errors.New("it has other files than the image")
	}
	return nil
}
