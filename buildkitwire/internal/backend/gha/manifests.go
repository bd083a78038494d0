package gha

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/moby/buildkit/cache/remotecache/signing"
	"github.com/moby/buildkit/util/progress"
	"github.com/opencontainers/go-digest"
	actionscache "github.com/tonistiigi/go-actions-cache"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/azure"
	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/objects"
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
	return objects.ReadEach(ctx, keys, func(ctx context.Context, key string) (*objects.Manifest, error) {
		text, err := s.read(ctx, key)
		if err != nil || text == nil {
			return nil, describe(key, err)
		}
		note, err := s.verify(ctx, text)
		if err != nil {
			return nil, describe(key, err)
		}
		manifest, err := objects.ParseManifest(text)
		manifest.Note = note
		return &manifest, describe(key, err)
	})
}

// read returns the content of the entry that prefix finds, or nil if no key starts with prefix.
func (s *store) read(ctx context.Context, prefix string) (text []byte, err error) {
	err = s.retry.Briefly().Do(ctx, func(ctx context.Context, moved func()) error {
		found, err := s.find(ctx, prefix)
		if err != nil || found == nil {
			text = nil
			return err
		}
		text, err = found.blob.ReadDocument(ctx, moved)
		if azure.IsMissing(err) { // it has just been evicted
			return nil
		}
		return err
	})
	return text, err
}

// verify checks the manifest's signature if the daemon requires one, and then returns a line for the progress output.
func (s *store) verify(ctx context.Context, manifest []byte) (note string, _ error) {
	if !s.service.Signing.Verify.Required {
		return "", nil
	}
	signature, err := s.read(ctx, signatureKey(manifest))
	if err != nil {
		return "", fmt.Errorf("reading its signature: %w", err)
	} else if signature == nil {
		return "", errors.New("it has no signature, and the daemon requires one")
	}
	signed := digest.FromBytes(manifest)
	if err := s.service.Verifier.Verify(ctx, signed, signature); err != nil {
		return "", fmt.Errorf("verifying its signature: %w", err)
	}
	return "verifying signature of cache index " + signed.String(), nil
}

func (*store) Encode(_ context.Context, listing backend.Listing) (backend.Documents, error) {
	return objects.Encode(listing, objects.IndexesOf(listing))
}

// Commit writes the signature first, so that no import finds the manifest without it.
func (s *store) Commit(ctx context.Context, _ backend.Listing, manifest backend.Document) error {
	if err := s.sign(ctx, manifest.Text); err != nil {
		return err
	}
	var own string
	for _, scope := range s.scopes {
		if scope.Permission&actionscache.PermissionWrite != 0 {
			own = scope.Scope
		}
	}
	key := s.manifestKey(own)
	return describe(key, s.writeNext(ctx, key+"#", manifest.Text))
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

// writeNext writes the manifest under the next free number, and skips any number that is taken. Stock waits up to 15
// seconds for a taken number, which is unnecessary because a manifest does not depend on the previous one.
func (s *store) writeNext(ctx context.Context, prefix string, text []byte) error {
	var last *link
	err := s.retry.Do(ctx, func(ctx context.Context, _ func()) (err error) {
		last, err = s.find(ctx, prefix)
		return err
	})
	if err != nil {
		return err
	}
	number := 0
	if last != nil {
		number, _ = strconv.Atoi(strings.TrimPrefix(last.key, prefix))
	}
	for range maxTakenNumbers {
		number++
		err = s.write(ctx, prefix+strconv.Itoa(number), backend.SectionOf(text))
		if !errors.Is(err, errTaken) {
			break
		}
	}
	return err
}
