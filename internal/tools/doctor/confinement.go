package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"strings"
)

// orConfinement returns the usual remedy. For a permission error, it first lists the security settings that are
// likely to have caused the error.
func orConfinement(cause error, remedy string) string {
	if !errors.Is(cause, os.ErrPermission) {
		return remedy
	}
	return strings.Join(append(confinements(os.DirFS("/proc")), remedy), "; or ")
}

var seccompFilter = regexp.MustCompile(`(?m)^Seccomp:\s*2$`)

// confinements lists the security settings that restrict this process, each with its remedy.
func confinements(proc fs.FS) (found []string) {
	read := func(name string) string {
		text, _ := fs.ReadFile(proc, name) // a kernel without the feature has no such file
		return strings.Trim(string(text), "\n\x00")
	}
	profile := read("self/attr/apparmor/current")
	if profile == "" {
		profile = read("self/attr/current") // before Linux 5.8, and shared with SELinux
	}
	name, isEnforced := strings.CutSuffix(profile, " (enforce)")
	isRestricted := read("sys/kernel/apparmor_restrict_unprivileged_userns") == "1"
	switch {
	case isEnforced && !strings.Contains(name, "unprivileged_userns"):
		found = append(found, fmt.Sprintf("the AppArmor profile %q is the likely cause: "+
			"give a container `--security-opt apparmor=unconfined`, or a pod the appArmorProfile Unconfined", name))
	case isEnforced || isRestricted && !strings.HasSuffix(profile, " (unconfined)"):
		found = append(found, "AppArmor's restriction of user namespaces is the likely cause: "+
			"run this under the distribution's rootlesskit, which has a profile, "+
			"or as root `sysctl kernel.apparmor_restrict_unprivileged_userns=0`")
	}
	if seccompFilter.MatchString(read("self/status")) {
		found = append(found, "a seccomp filter is the likely cause: "+
			"give a container `--security-opt seccomp=unconfined`, or a pod the seccompProfile Unconfined")
	}
	return found
}
