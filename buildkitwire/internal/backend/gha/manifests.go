package gha

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/moby/buildkit/cache/remotecache/signing"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/azure"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/objects"
	"github.com/lazylayer/lazylayer/internal/ranges"
	"github.com/lazylayer/lazylayer/internal/sharedcache"
)

// maxTakenNumbers bounds the search for a manifest's next number.
const maxTakenNumbers = 100

// manifestKey returns the prefix of a scope's manifest keys. The full key adds "#" and a number that grows with each
// export.
func (s *store) manifestKey(scope string) string {
	key := "index-" + s.name + "-1-" + digest.FromString(scope).Encoded()[:8]
	if rules := s.service.Signing; rules.Sign != nil || rules.Verify.Required {
		key += "-sig"
	}
	return key
}

func signatureKey(manifest []byte) string { return blobKey(digest.FromBytes(manifest)) + "-sig" }

// ReadManifests reads one manifest for each scope in the token: the job's own branch, and its fallback branches.
func (s *store) ReadManifests(ctx context.Context) ([]objects.Manifest, error) {
	var keys []string
	for _, scope := range s.scopes {
		keys = append(keys, s.manifestKey(scope.Scope))
	}
	rules := s.service.Signing
	return objects.ReadEach(ctx, keys, func(ctx context.Context, key string) (*objects.Manifest, error) {
		manifest, err := name{s, key}.readManifest(ctx, s.retry.Briefly(), rules.Verify.Required)
		if manifest != nil && rules.Sign != nil && !rules.Verify.Required {
			manifest.Name = "" // an export must verify what it signs
		}
		return manifest, err
	})
}

// name implements backend.Name. The version of a manifest is its full key.
type name struct {
	*store
	key string
}

func (n name) String() string { return fmt.Sprintf("gha %s %q", n.id, n.key) }

// readManifest returns nil if there is none.
func (n name) readManifest(ctx context.Context, retry ranges.Retry, mustVerify bool) (*objects.Manifest, error) {
	text, version, err := n.read(ctx, retry, n.key)
	if err != nil || text == nil {
		return nil, describe(n.key, err)
	}
	var manifest objects.Manifest
	var note string
	if mustVerify {
		note, err = n.verify(ctx, text)
	}
	if err == nil {
		manifest, err = objects.ParseManifest(text)
	}
	manifest.Name, manifest.Version, manifest.Note = n.String(), version, note
	return &manifest, describe(n.key, err)
}

// Read takes a manifest without a valid signature for an empty one, so that no export signs another's records.
func (n name) Read(ctx context.Context) (sharedcache.Snapshot, error) {
	rules := n.service.Signing
	manifest, err := n.readManifest(ctx, n.retry, rules.Sign != nil || rules.Verify.Required)
	if errors.As(err, new(notSigned)) {
		err = nil
	}
	return objects.SnapshotOf(manifest, err)
}

type notSigned struct{ error }

// read returns the content and the key of the entry that prefix finds. The content is nil if no key starts with prefix.
func (s *store) read(ctx context.Context, retry ranges.Retry, prefix string) (text []byte, key string, err error) {
	err = retry.Do(ctx, func(ctx context.Context, moved func()) error {
		found, err := s.find(ctx, prefix)
		if err != nil || found == nil {
			text = nil
			return err
		}
		key = found.key
		text, _, err = found.blob.ReadDocument(ctx, moved)
		if azure.IsMissing(err) { // it has just been evicted
			return nil
		}
		return err
	})
	return text, key, err
}

// verify checks the manifest's signature, and returns a line for the progress output.
func (s *store) verify(ctx context.Context, manifest []byte) (note string, _ error) {
	signature, _, err := s.read(ctx, s.retry.Briefly(), signatureKey(manifest))
	if err != nil {
		return "", fmt.Errorf("reading its signature: %w", err)
	} else if signature == nil {
		return "", notSigned{errors.New("it has no signature, and the daemon requires one")}
	}
	signed := digest.FromBytes(manifest)
	if err := s.service.Verifier.Verify(ctx, signed, signature); err != nil {
		return "", notSigned{fmt.Errorf("verifying its signature: %w", err)}
	}
	return "verifying signature of cache index " + signed.String(), nil
}

func (*store) Encode(_ context.Context, listing backend.Listing) (backend.Documents, error) {
	return objects.Encode(listing)
}

func (s *store) sign(ctx context.Context, manifest []byte) error {
	rules := s.service.Signing.Sign
	if rules == nil || len(rules.Command) == 0 {
		return nil
	}
	done := progress.OneOff(ctx, "signing cache index "+digest.FromBytes(manifest).String())
	signature, err := signing.NewSigner(rules.Command, s.service.Verifier).Sign(ctx, manifest)
	if err != nil {
		return done(err)
	}
	key, content := signatureKey(manifest), backend.SectionOf(signature)
	return done(describe(key, s.orUnderLongerKey(ctx, key, content, s.write(ctx, key, content))))
}

// Commit writes the manifest under the next number. Only one export can take a number, which makes the write conditional.
// The signature goes first, so that no import finds the manifest without it.
func (n name) Commit(ctx context.Context, _ backend.Listing, manifest backend.Document, over *string) (string, error) {
	last, err := n.lastKey(ctx, over)
	if err == nil {
		err = n.sign(ctx, manifest.Text)
	}
	if err != nil {
		return "", err
	}
	number, _ := strconv.Atoi(strings.TrimPrefix(last, n.key+"#"))
	for taken := 0; ; taken++ {
		key := n.key + "#" + strconv.Itoa(number+1+taken)
		err := n.write(ctx, key, backend.SectionOf(manifest.Text))
		if !errors.Is(err, errTaken) || taken == maxTakenNumbers {
			return key, describe(n.key, err)
		} else if over != nil {
			if err := n.awaitOther(ctx, over); err != nil {
				return "", err
			}
		}
	}
}

// lastKey returns "" if there is no manifest, and [backend.ErrMoved] if over is set to another key.
func (n name) lastKey(ctx context.Context, over *string) (key string, _ error) {
	err := n.retry.Do(ctx, func(ctx context.Context, _ func()) error {
		last, err := n.find(ctx, n.key+"#")
		if last != nil {
			key = last.key
		}
		return err
	})
	if err == nil && over != nil && key != *over {
		return "", backend.ErrMoved
	}
	return key, describe(n.key, err)
}

// awaitOther waits for the manifest of the export that has taken a number. It returns nil if that does not come, as after
// a job was cancelled. Stock waits as long.
func (n name) awaitOther(ctx context.Context, over *string) error {
	deadline := time.Now().Add(n.retry.Briefly().Patience)
	for pause := 100 * time.Millisecond; time.Now().Before(deadline); pause *= 2 {
		if err := backend.Pause(ctx, min(pause, time.Until(deadline))); err != nil {
			return err
		} else if _, err := n.lastKey(ctx, over); err != nil {
			return err
		}
	}
	return nil
}
