package integration

import (
	"fmt"
	"os"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// stackedOverlay mounts an overlay on one of the step's own directories, as buildah and nested builders do.
const stackedOverlay = "RUN --security=insecure mkdir /m && " +
	"mount -t overlay -o lowerdir=/app:/base overlay /m && echo lines $(wc -l < /m/numbers)\n"

var insecureFlags = []string{"--allow-insecure-entitlement", "security.insecure"}

func TestAStepCanMountAnOverlayOnALazyLayer(t *testing.T) {
	s := newScene(t)
	stamp := s.fill(s.ours(), chunked)
	daemon := start(t, harness.DaemonOptions{Flags: insecureFlags})
	build := s.build(daemon, stackedOverlay+printStamp, append(s.importFlags(), "--allow", "security.insecure")...)
	requireLazyHit(t, build, stamp)
	require.True(t, build.Printed("lines 100000"), build.Progress)
}

// systemd gives every mount shared propagation.
func TestABulkCopyIsHiddenFromOtherStepsUnderSharedPropagation(t *testing.T) {
	s := newScene(t)
	const dirs, files, copies = 100, 32, 4
	entries := []harness.TarEntry{harness.Dir("src", 0o755), withXattrs(textFile("src/noted"), "user.note", "prevents one copy of it all")}
	for dir := range dirs {
		entries = append(entries, harness.Dir(fmt.Sprint("src/", dir), 0o755))
		for file := range files {
			entries = append(entries, textFile(fmt.Sprintf("src/%d/%d", dir, file)))
		}
	}
	// BuildKit mounts a single layer with a bind mount, and more layers with an overlay.
	require.NoError(t, s.registry.PushImage("flat", ocispec.ImageConfig{}, harness.Tar(entries...)))
	convert(t, s.ref("flat"), s.ref("flat"))
	dockerfile, last := "FROM "+s.ref("flat")+" AS flat\n", "FROM "+s.ref("base")+"\nRUN"
	for i := range copies {
		dockerfile += fmt.Sprintf("FROM scratch AS copy%d\nCOPY --from=flat %s /src /to%[1]d\n", i, []string{"", "--chmod=755"}[i%2])
		last += fmt.Sprintf(" --mount=from=copy%d,target=/m/%[1]d", i)
	}
	daemon := start(t, harness.DaemonOptions{Wrapper: after("mount --make-rshared /")})
	build := must(daemon.Build(dockerfile + last + " echo files $(find /m -type f | wc -l)"))(t)
	require.Equal(t, []string{fmt.Sprint(copies * (dirs*files + 1))}, linesAfter("files", build))
	require.NotContains(t, daemon.Log(), "copied one by one")
}

// setarch makes the kernel report a release from before the volatile option.
func TestNoOverlayIsVolatileBeforeLinux510(t *testing.T) {
	s := newScene(t)
	first := s.inFreshMount(fillMount)
	daemon := start(t, harness.DaemonOptions{Rootful: os.Geteuid() == 0, Wrapper: []string{"setarch", "--uname-2.6"}})
	build := must(daemon.Build(s.onBase(mountStep("", `sed -n 's/.* - overlay /overlay /p' /proc/self/mountinfo`)), s.importFlags()...))(t)
	requireFinds(t, build, first)
	require.Len(t, linesAfter("overlay", build), 1)
	require.NotContains(t, build.Progress, "volatile")
}

func TestTouchedFilesStayReadableOnANewFUSEMount(t *testing.T) {
	s := newScene(t)
	s.inFreshMount("for i in $(seq 100 299); do echo $i > $i; done")
	for name, rootful := range privileges() {
		s.run(name, func(s *scene) {
			options := patient
			options.Rootful = rootful
			daemon := start(s.T, options)
			touched := must(daemon.Build(s.onBase(mountStep("", "touch 2*")), s.importFlags()...))(s.T)
			requireFinds(s.T, must(restarted(s.T, daemon, options).Build(s.onBase(mountStep("", "cat *"))))(s.T), touched)
		})
	}
}
