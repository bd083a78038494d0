package gha

import (
	"context"
	"errors"
	"net/http/httptest"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
	"unsafe"

	stockgha "github.com/moby/buildkit/cache/remotecache/gha"
	"github.com/moby/buildkit/cache/remotecache/signing"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend"
	"github.com/lazylayer/lazylayer/internal/compat"
	"github.com/lazylayer/lazylayer/internal/harness"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// digestVerifier replaces Sigstore, which tests cannot reach. A valid signature is the digest of the signed data.
type digestVerifier struct{}

func (digestVerifier) Verify(_ context.Context, signed digest.Digest, signature []byte) error {
	if !strings.HasPrefix(string(signature), signed.Encoded()) {
		return errors.New("the signature is another's")
	}
	return nil
}

func startStandIn(t *testing.T) (*harness.GitHubCache, string) {
	host, err := harness.NewHost()
	require.NoError(t, err)
	if _, err := host.Tool("node"); err != nil && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	azurite, err := host.StartAzurite(t.TempDir())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, azurite.Kill()) })
	storage, err := azurite.NewContainer()
	require.NoError(t, err)
	_, err = storage.Create(t.Context(), nil)
	require.NoError(t, err)
	service := harness.NewGitHubCache(storage)
	server := httptest.NewServer(service)
	t.Cleanup(server.Close)
	return service, server.URL
}

// This test runs stock's backend in its own process, because a real daemon always verifies with Sigstore.
func TestSignedManifestsWorkBothWays(t *testing.T) {
	service, url := startStandIn(t)
	ctx, token := t.Context(), harness.GitHubToken(time.Now().Add(time.Hour), harness.GitHubMain)
	rules := signing.Config{Sign: &signing.SignConfig{Command: []string{"sha256sum"}}, Verify: signing.VerifyConfig{Required: true}}
	ours, err := (&Service{Retry: ranges.Retry{Patience: time.Minute}, Signing: rules, Verifier: digestVerifier{}}).Open(ctx, map[string]string{"url_v2": url, "token": token})
	require.NoError(t, err)
	stock := &stockgha.Config{Scope: "buildkit", URL: url, Token: token, Version: 2, Config: &rules}
	*(*signing.Verifier)(unsafe.Pointer(reflect.ValueOf(stock).Elem().FieldByName("verifier").UnsafeAddr())) = digestVerifier{}
	stockFinds := func(record digest.Digest) (bool, error) {
		importer, err := stockgha.NewImporter(stock)
		require.NoError(t, err)
		records, err := importer.Resolve(ctx, ocispec.Descriptor{}, "test", nil)
		return err == nil && compat.PartsOf(records)[0].Keys.Exists(record.String()), err
	}
	stocksRecord, ourRecord := digest.FromString("stock's"), digest.FromString("ours")

	exporter, err := stockgha.NewExporter(stock)
	require.NoError(t, err)
	_, _, err = exporter.Add(stocksRecord, nil, nil)
	require.NoError(t, err)
	_, err = exporter.Finalize(ctx)
	require.NoError(t, err)
	manifests, err := ours.ReadManifests(ctx)
	require.NoError(t, err)
	require.Equal(t, stocksRecord, manifests[0].Records[0].Digest)
	require.Contains(t, manifests[0].Note, "verifying signature")

	text := []byte(`{"records":[{"digest":"` + ourRecord + `"}],"lazylayer-v1":{}}`)
	target, err := ours.Target(ctx)
	require.NoError(t, err)
	own := target.Names[0]
	for range 2 { // the second write finds that its signature already exists
		_, err := own.Commit(ctx, backend.Listing{}, backend.NewDocument("", text), nil)
		require.NoError(t, err)
		held, err := own.Read(ctx)
		require.NoError(t, err)
		require.Equal(t, ourRecord, held.Config.Records[0].Digest)
		found, err := stockFinds(ourRecord)
		require.NoError(t, err)
		require.True(t, found)
	}

	entries := service.Entries()
	isSignature := func(entry harness.GitHubEntry) bool { return strings.HasSuffix(entry.Key, "-sig") }
	signature := slices.IndexFunc(entries, func(entry harness.GitHubEntry) bool { return entry.Key == signatureKey(text) })
	require.Contains(t, entries[signature+1].Key, "-sig#2", "the signature comes first")
	entries[signature].Blob = entries[slices.IndexFunc(entries, isSignature)].Blob
	for want, changed := range map[string][]harness.GitHubEntry{"the signature is another's": entries, "no signature": slices.DeleteFunc(slices.Clone(entries), isSignature)} {
		service.SetEntries(changed)
		_, err = ours.ReadManifests(ctx)
		require.ErrorContains(t, err, want)
		_, err = stockFinds(ourRecord)
		require.Error(t, err)
		held, err := own.Read(ctx)
		require.NoError(t, err)
		require.Empty(t, held.Config.Records, "an export must not sign them")
	}
}
