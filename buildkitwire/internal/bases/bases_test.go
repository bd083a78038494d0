package bases

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// This is version 1, as released. Never change it.
const frozenKey, frozenClaims = "lazylayer.base-claims.v1", "sha256:d2 sha256:b2 sha256:c2 20\nsha256:d1 sha256:b1 sha256:c1 10"

func TestFrozenClaimsAreRead(t *testing.T) {
	require.Equal(t, frozenKey, claimsKey)
	lines := distinctLines([]string{frozenClaims, "", frozenClaims})
	require.Len(t, lines, 2)
	first, err := parseClaim(lines[0])
	require.NoError(t, err)
	require.Equal(t, claim{diffID: "sha256:d1", blob: "sha256:b1", tocDigest: "sha256:c1", size: 10}, first)
	require.Equal(t, lines[0], first.String())
}
