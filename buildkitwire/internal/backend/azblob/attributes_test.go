package azblob

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// The saved attributes must never change, because existing state directories contain them.
func TestVersion1SavedAttributes(t *testing.T) {
	const account = "https://ci.blob.example"
	frozen := map[string]string{"account_url": account, "container": "buildkit-cache", "blobs_prefix": "app/blobs"}
	parsed, err := parseAttributes(map[string]string{"account_url": account, "prefix": "app/", "name": "main"})
	require.NoError(t, err)
	require.Equal(t, frozen, parsed.saved())
	require.True(t, HasSaved(frozen))
	require.Equal(t, "app/blobs/sha256:aa", restored(frozen).blobKey("sha256:aa"))
	require.Equal(t, parsed.blobs(nil).Name, Reopen(frozen).Name)
}

func TestNoSecretIsSaved(t *testing.T) {
	for _, attrs := range []map[string]string{
		{"account_url": "https://ci.blob.example", "secret_access_key": "czNjcjN0"},
		{"account_url": "https://ci.blob.example?sig=s3cr3t"},
		{"account_url": "https://ci:s3cr3t@ci.blob.example"},
	} {
		parsed, err := parseAttributes(attrs)
		require.NoError(t, err)
		require.Nil(t, parsed.saved())
	}
}
