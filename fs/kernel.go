package fs

import (
	"fmt"
	"sync"

	"golang.org/x/sys/unix"
)

// mustAnswerOpen reports whether this kernel can deadlock a server that leaves opening files to the kernel.
var mustAnswerOpen = sync.OnceValue(func() bool {
	var name unix.Utsname
	return unix.Uname(&name) != nil || mayDeadlockInReadahead(unix.ByteSliceToString(name.Release[:]))
})

// readaheadFixedIn has the first release of each stable series with commit bd5603eaae0a.
var readaheadFixedIn = map[[2]int]int{{6, 1}: 160, {6, 6}: 120, {6, 12}: 64, {6, 18}: 3}

// mayDeadlockInReadahead reports whether a kernel release may have CVE-2025-68821. There, a file that the server never
// opened can be evicted while its read-ahead is under way. If the server's own thread evicts it, to reclaim memory,
// the thread waits for itself and cannot be killed.
//
// The fault came with Linux 6.9, was copied into older stable series, and is fixed in 6.19. Distributions copy
// patches without changing the release's number, so every release from RHEL 9's 5.14 on is suspect unless its number
// proves the fix.
func mayDeadlockInReadahead(release string) bool {
	var major, minor, patch int
	if count, _ := fmt.Sscanf(release, "%d.%d.%d", &major, &minor, &patch); count < 2 {
		return true
	}
	if fixed, ok := readaheadFixedIn[[2]int{major, minor}]; ok {
		return patch < fixed
	}
	return major == 5 && minor >= 14 || major == 6 && minor < 19
}
