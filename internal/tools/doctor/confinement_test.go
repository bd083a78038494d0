package doctor

import (
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
)

// Few machines let a test load an AppArmor profile, so this test uses fake /proc files that show one.
func TestConfinementsAreNamed(t *testing.T) {
	const profile, oldProfile, restriction = "self/attr/apparmor/current", "self/attr/current", "sys/kernel/apparmor_restrict_unprivileged_userns"
	for name, c := range map[string]struct {
		files map[string]string
		want  []string
	}{
		"none":              {map[string]string{profile: "unconfined\n", restriction: "0\n", "self/status": "Seccomp:\t0\nSeccomp_filters:\t2\n"}, nil},
		"SELinux":           {map[string]string{oldProfile: "system_u:system_r:spc_t:s0\x00"}, nil},
		"only complaining":  {map[string]string{profile: "docker-default (complain)\n"}, nil},
		"an old kernel":     {map[string]string{oldProfile: "docker-default (enforce)\n"}, []string{`AppArmor profile "docker-default"`}},
		"Ubuntu, outside":   {map[string]string{profile: "unconfined\n", restriction: "1\n"}, []string{"apparmor_restrict_unprivileged_userns=0"}},
		"Ubuntu, inside":    {map[string]string{profile: "unprivileged_userns (enforce)\n"}, []string{"apparmor_restrict_unprivileged_userns=0"}},
		"Ubuntu, exempted":  {map[string]string{profile: "rootlesskit (unconfined)\n", restriction: "1\n"}, nil},
		"Docker's defaults": {map[string]string{profile: "docker-default (enforce)\n", "self/status": "Name:\tx\nSeccomp:\t2\n"}, []string{"apparmor=unconfined", "seccomp=unconfined"}},
	} {
		proc := fstest.MapFS{}
		for file, text := range c.files {
			proc[file] = &fstest.MapFile{Data: []byte(text)}
		}
		found := confinements(proc)
		require.Len(t, found, len(c.want), name)
		for i, want := range c.want {
			require.Contains(t, found[i], want, name)
		}
	}
}
