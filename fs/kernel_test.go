package fs

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOpenIsAnsweredUnlessTheKernelIsKnownToBeSound(t *testing.T) {
	for _, release := range []string{
		"5.14.0-570.el9.x86_64", "5.15.196", "6.1.0-41-amd64", "6.1.158", "6.6.119", "6.8.0-90-generic", "6.9.0", "6.12.63+deb13-amd64",
		"6.17.0-1008-azure", "6.18.2", "6.18-rc1", "unknown",
	} {
		require.True(t, mayDeadlockInReadahead(release), release)
	}
	for _, release := range []string{
		"5.4.0-216-generic", "5.10.0-32-amd64", "6.1.160", "6.6.120", "6.12.64+deb13-amd64", "6.18.3", "6.19.0", "7.0.1",
	} {
		require.False(t, mayDeadlockInReadahead(release), release)
	}
}

// AnswerOpen makes a test's mounts behave as on a kernel with or without the deadlock.
func AnswerOpen(t *testing.T, answers bool) {
	before := mustAnswerOpen
	mustAnswerOpen = func() bool { return answers }
	t.Cleanup(func() { mustAnswerOpen = before })
}
