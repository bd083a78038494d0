// Package doctor checks whether this host can run lazy layers.
//
// It re-executes the running binary to try mounts in separate namespaces. A program that calls [Examine] must
// therefore call [Probe] when it is run with the hidden command [ProbeCommand].
package doctor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"slices"
	"strconv"
	"strings"

	subids "github.com/moby/sys/user"
	"github.com/moby/sys/userns"

	"github.com/lazylayer/lazylayer/fetch"
	"github.com/lazylayer/lazylayer/internal/tools/images"
)

// Check is one finding.
type Check struct {
	Name   string `json:"name"`
	OK     bool   `json:"ok"`
	Detail string `json:"detail"`
	Remedy string `json:"remedy,omitempty"`
}

func passed(name, detail string) Check { return Check{Name: name, OK: true, Detail: detail} }

func failed(name string, cause error, remedy string) Check {
	return Check{Name: name, Detail: cause.Error(), Remedy: remedy}
}

// Examine runs all checks for the current user and for a daemon whose state is in stateDir. An empty stateDir means
// the default. If reference is not empty, Examine also checks that reference's registry.
func Examine(ctx context.Context, stateDir, reference string) []Check {
	namespaces, mounts := checkMounts(ctx, stateDir)
	checks := []Check{mounts.FUSE, namespaces, checkSubordinateIDs(), mounts.Overlayfs, mounts.Programs, checkRunc(ctx)}
	if reference != "" {
		checks = append(checks, checkRanges(ctx, reference))
	}
	return checks
}

// isRealRoot is false for the root of a user namespace.
func isRealRoot() bool { return os.Geteuid() == 0 && !userns.RunningInUserNS() }

// idsNeeded covers the user and group IDs that images use, up to the user "nobody".
const idsNeeded = 65536

func checkSubordinateIDs() Check {
	const name = "subordinate IDs"
	if isRealRoot() {
		return passed(name, "root needs none")
	}
	if os.Geteuid() == 0 {
		uids, uidErr := subids.CurrentProcessUIDMap()
		gids, gidErr := subids.CurrentProcessGIDMap()
		count := min(mapped(uids), mapped(gids))
		if err := errors.Join(uidErr, gidErr); err != nil || count < idsNeeded {
			return failed(name, errors.Join(fmt.Errorf("this user namespace has only %d IDs", count), err),
				"make the namespace with rootlesskit, as a user with 65536 subordinate IDs")
		}
		return passed(name, fmt.Sprintf("this user namespace has %d", count))
	}
	owner := strconv.Itoa(os.Geteuid())
	if account, err := user.Current(); err == nil {
		owner = account.Username
	}
	for _, file := range []string{"/etc/subuid", "/etc/subgid"} {
		if count := granted(file, owner); count < idsNeeded {
			return failed(name, fmt.Errorf("%s gives %s %d IDs, and images need %d", file, owner, count, idsNeeded),
				"as root, with a range that is free: usermod --add-subuids 100000-165535 --add-subgids 100000-165535 "+owner)
		}
	}
	for _, program := range []string{"newuidmap", "newgidmap", "rootlesskit"} {
		if _, err := exec.LookPath(program); err != nil {
			return failed(name, fmt.Errorf("%s is not installed", program), "install the packages uidmap and rootlesskit")
		}
	}
	return passed(name, owner+" has them, and the programs that map them")
}

func mapped(ranges []subids.IDMap) (count int64) {
	for _, r := range ranges {
		count += r.Count
	}
	return count
}

func granted(file, owner string) (count int64) {
	ranges, _ := subids.ParseSubIDFile(file) // a missing file grants none
	for _, r := range ranges {
		if slices.Contains([]string{owner, strconv.Itoa(os.Geteuid())}, r.Name) {
			count += r.Count
		}
	}
	return count
}

func checkRunc(ctx context.Context) Check {
	const name, remedy = "runc", "install the package runc, or name another runtime with --oci-worker-binary"
	for _, program := range []string{"buildkit-runc", "runc"} {
		if path, err := exec.LookPath(program); err == nil {
			version, err := exec.CommandContext(ctx, path, "--version").Output()
			if err != nil {
				return failed(name, fmt.Errorf("%s does not run: %w", path, err), remedy)
			}
			line, _, _ := strings.Cut(string(version), "\n")
			return passed(name, line)
		}
	}
	return failed(name, errors.New("neither runc nor buildkit-runc is on the PATH"), remedy)
}

func checkRanges(ctx context.Context, reference string) Check {
	const name = "range requests"
	switch err := images.CheckRanges(ctx, reference); {
	case err == nil:
		return passed(name, "the registry sends parts of blobs")
	case errors.Is(err, fetch.ErrNoRanges):
		return failed(name, err,
			"have it, and any proxy or storage behind it, answer Range with 206; until then each layer is downloaded whole")
	default:
		return failed(name, err, "name an image or a cache that exists, and that your Docker configuration lets you pull")
	}
}
