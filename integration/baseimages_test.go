package integration

import (
	"archive/tar"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// undoingLayer fills a directory and then replaces the directory with a file.
// A daemon cannot mount such a layer, and has to extract it.
var undoingLayer = harness.Tar(textFile("undone/inside"), textFile("undone"), harness.Symlink("to-etc", "etc"))

// privileges returns the values of DaemonOptions.Rootful that the current user can run, keyed by subtest name.
func privileges() map[string]bool {
	if os.Geteuid() != 0 {
		return map[string]bool{"rootless": false}
	}
	return map[string]bool{"rootless": false, "as root": true}
}

func withXattrs(entry harness.TarEntry, namesAndValues ...string) harness.TarEntry {
	entry.PAXRecords = map[string]string{}
	for pair := range slices.Chunk(namesAndValues, 2) {
		entry.PAXRecords["SCHILY.xattr."+pair[0]] = pair[1]
	}
	return entry
}

// readableBy7 is the ACL user::rw-,user:7:r--,group::---,mask::r--,other::---.
const readableBy7 = "\x02\x00\x00\x00" + "\x01\x00\x06\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\x07\x00\x00\x00" +
	"\x04\x00\x00\x00\xff\xff\xff\xff" + "\x10\x00\x04\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"

func TestEntriesOfRealBaseImagesCostNoLaziness(t *testing.T) {
	s := newScene(t)
	entries := []harness.TarEntry{
		{Header: tar.Header{Typeflag: tar.TypeXGlobalHeader, Name: "pax_global_header", PAXRecords: map[string]string{"comment": "a commit"}}},
		withXattrs(harness.Dir("buildah", 0o755), "user.overlay.origin", "", "user.overlay.impure", "y"),
		withXattrs(harness.File("secret", 0o640, []byte("granted\n")), "system.posix_acl_access", readableBy7),
		withXattrs(harness.Dir("shared", 0o755), "system.posix_acl_default", readableBy7), harness.File("shared/old", 0o640, []byte("inherited\n")),
		harness.Dir("usr", 0o755), harness.Dir("usr/lib", 0o755), harness.Symlink("usr/lib64", "lib"), harness.Symlink("lib64", "usr/lib64"), textFile("lib64/ld.so"),
	}
	layer := harness.Tar(entries...)
	require.NoError(t, s.registry.PushImage("real", ocispec.ImageConfig{}, layer, must(harness.BusyboxLayer())(t), layer))
	convert(t, s.ref("real"), s.ref("real:lazy"))
	for _, inspected := range reported[inspection](t, "inspect", s.ref("real:lazy")).Layers {
		require.True(t, inspected.Lazy, inspected.Reason)
	}
	require.Equal(t, "lib64/ld.so\n", printed(t, "cat", s.ref("real"), "usr/lib/ld.so"))

	const steps = "\nRUN echo new > /shared/new && touch /buildah/new\nUSER 7\nRUN cat /secret /shared/old /shared/new /usr/lib/ld.so > /tmp/read\n"
	for name, rootful := range privileges() {
		s.run(name, func(s *scene) {
			// Leave times out of the listing, because the files that steps write get the current time.
			listing := steps + "RUN cat /tmp/read && ls -lnR /buildah /shared /usr/lib | awk '{print $1, $3, $NF}' | md5sum | sed 's/^/listing /'"
			stock := must(start(s.T, harness.DaemonOptions{Program: harness.Buildkitd, Rootful: rootful}).Build("FROM " + s.ref("real") + listing))(s.T)
			_, want, found := strings.Cut(stock.Progress[strings.LastIndex(stock.Progress, "inherited"):], "listing ")
			require.True(s, found, stock.Progress)
			for tag, way := range map[string]string{"lazy": "lazy", "latest": "streamed"} {
				daemon := start(s.T, harness.DaemonOptions{Rootful: rootful})
				build := must(daemon.Build("FROM " + s.ref("real:"+tag) + listing))(s.T)
				require.Contains(s, build.Progress, "listing "+want[:32])
				require.False(s, build.Extracted(), build.Progress)
				require.Subset(s, []string{way}, strings.Fields(waysOf(statusOf(s.T, daemon))))
			}
		})
	}
}

// Whether a rootless daemon may set a label depends on the kernel's security modules.
func TestSecurityLabelsAreLazyWhereStockCanSetThem(t *testing.T) {
	s := newScene(t)
	images := []string{
		s.pushLazy("selinux", harness.Tar(withXattrs(textFile("f"), "security.selinux", "system_u:object_r:container_file_t:s0\x00"))),
		s.pushLazy("ima", harness.Tar(withXattrs(textFile("f"), "security.ima", "\x04\x04"+strings.Repeat("h", 32)))),
	}
	for name, rootful := range privileges() {
		s.run(name, func(s *scene) {
			stock, ours := start(s.T, harness.DaemonOptions{Program: harness.Buildkitd, Rootful: rootful}), start(s.T, harness.DaemonOptions{Rootful: rootful})
			for _, from := range images {
				_, stockErr := stock.Build(from + "RUN echo more >> /f")
				build, err := ours.Build(from + "RUN echo more >> /f")
				if stockErr != nil {
					requireFailure(s.T, build, err, "failed to setxattr")
					continue
				}
				require.NoError(s, err)
				require.False(s, build.Extracted(), build.Progress)
			}
		})
	}
}

func TestLsattrWorksOnLowerFiles(t *testing.T) {
	s := newScene(t)
	// The step runs the host's lsattr, with the host's libraries.
	program := must(exec.LookPath("lsattr"))(t)
	entries := []harness.TarEntry{harness.File("bin/lsattr", 0o755, must(os.ReadFile(program))(t))}
	for word := range strings.FieldsSeq(must(harness.Output(exec.Command("ldd", program)))(t)) {
		if strings.HasPrefix(word, "/") {
			entries = append(entries, harness.File(word, 0o755, must(os.ReadFile(word))(t)))
		}
	}
	dockerfile := s.pushLazy("lsattr", harness.Tar(entries...)) + "RUN lsattr -pd /etc/group /root > /flags && touch -d @1 /flags\nFROM scratch\nCOPY --from=0 /flags /\n"
	want, _ := filesOf(t, s.stock(), dockerfile)
	got, build := filesOf(t, s.ours(), dockerfile)
	require.Equal(t, want, got)
	require.False(t, build.Extracted(), build.Progress)
}

func TestToolsReadLayersThatADaemonExtracts(t *testing.T) {
	s := newScene(t)
	deep := strings.Repeat("d/", 600) + "f"
	s.pushLazy("odd", sparseLayer(t), undoingLayer, harness.Tar(textFile("own"), textFile(".wh.own"), textFile(deep),
		harness.Symlink("one", "two"), harness.Symlink("two", "/etc"), textFile("one/lazylayer-test/f")))
	require.NoError(t, s.registry.PushImage("plain", ocispec.ImageConfig{}, sparseLayer(t), undoingLayer))
	const script = "ls | xargs; cat undone etc/lazylayer-test/f; sha256sum holes"
	shown := inMount(t, s.ref("odd"), script, "rootlesskit")
	stock := must(s.stock().Build("FROM " + s.ref("odd") + " AS odd\nFROM odd\nRUN --mount=from=odd,target=/odd cd /odd && " + script))(t)
	for line := range strings.Lines(shown) {
		require.True(t, stock.Printed(strings.TrimSpace(line)), "%s\n%s", line, stock.Progress)
	}
	require.Equal(t, 4, strings.Count(shown, "\n"), shown)
	require.Equal(t, deep+"\n", printed(t, "cat", s.ref("odd"), deep))
	require.Equal(t, "holes to-etc undone", namesIn(t, s.ref("plain")))
	require.Contains(t, shown, digest.FromString(printed(t, "cat", s.ref("plain"), "holes")).Encoded())

	// Like a build, the tools ignore an index that does not match the digest in the manifest.
	manifest := must(s.registry.Manifest("odd", "latest"))(t).Manifest
	manifest.Layers[0].Annotations = map[string]string{tocAnnotation: digest.FromString("stale").String()}
	require.NoError(t, s.registry.PutManifest("odd", "stale", manifest))
	require.Equal(t, "root:x:0:\n", printed(t, "cat", s.ref("odd:stale"), "etc/group"))

	// A layer whose tar the tools have to rewrite is verified like any other layer.
	sparse := manifest.Layers[1]
	s.flipByte(sparse.Digest, sparse.Size-2)
	requireRefusal(t, 1, sparse.Digest.String(), "ls", s.ref("odd"))
}

func TestInspectAgreesWithABuild(t *testing.T) {
	s := newScene(t)
	layers := [][]byte{
		must(harness.BusyboxLayer())(t), // this layer is left without an index
		harness.Tar(harness.Dir("alone", 0o755), textFile("alone/f")),
		undoingLayer,
		harness.Tar(textFile("to-etc/through-an-extracted-layer")),
		harness.Tar(harness.Symlink("one", "two"), harness.Symlink("two", "/etc")),
		harness.Tar(textFile("one/lazylayer-test/f")),
		harness.Tar(textFile("own"), harness.TarEntry{Header: tar.Header{Typeflag: tar.TypeChar, Name: "zero-zero"}}),
	}
	require.NoError(t, s.registry.PushImage("mixed", ocispec.ImageConfig{}, layers...))
	convert(t, s.ref("mixed"), s.ref("mixed:lazy"))
	manifest := must(s.registry.Manifest("mixed", "lazy"))(t).Manifest
	manifest.Layers[0] = must(s.registry.Manifest("mixed", "latest"))(t).Layers[0]
	require.NoError(t, s.registry.PutManifest("mixed", "lazy", manifest))

	inspected := reported[inspection](t, "inspect", s.ref("mixed:lazy")).Layers
	require.Regexp(t, `\n7 +6 .* only rootless: as root, "zero-zero"`, printed(t, "inspect", s.ref("mixed:lazy")))
	for name, rootful := range privileges() {
		s.run(name, func(s *scene) {
			daemon := start(s.T, harness.DaemonOptions{Rootful: rootful})
			must(daemon.Build("FROM " + s.ref("mixed:lazy") + "\nRUN true"))(s.T)
			var said, mounted []digest.Digest
			for _, layer := range inspected {
				if rootful && layer.LazyAsRoot || !rootful && layer.LazyRootless {
					said = append(said, layer.Digest)
				}
			}
			for _, layer := range statusOf(s.T, daemon).Layers {
				if layer.Way == "lazy" {
					mounted = append(mounted, layer.Digest)
				}
			}
			require.ElementsMatch(s, said, mounted)
			require.Contains(s, said, inspected[3].Digest)
		})
	}
}

func TestInspectDownloadsOnlyWhatAnAnswerDependsOn(t *testing.T) {
	s := newScene(t)
	base := harness.Tar(textFile("file"), harness.File("data", 0o644, baseData))
	onGzipBase := func(name string, layer []byte) (reason string, bytesDown int64) {
		require.NoError(t, s.registry.PushImage(name, ocispec.ImageConfig{}, base, layer))
		convert(t, s.ref(name), s.ref(name+":lazy"))
		manifest := must(s.registry.Manifest(name, "lazy"))(t).Manifest
		manifest.Layers[0] = must(s.registry.Manifest(name, "latest"))(t).Layers[0]
		require.NoError(t, s.registry.PutManifest(name, "lazy", manifest))
		s.link.TakeTraffic()
		return reported[inspection](t, "inspect", s.ref(name+":lazy")).Layers[1].Reason, s.link.TakeTraffic().BytesDown
	}
	reason, bytesDown := onGzipBase("alone", harness.Tar(harness.Dir("file", 0o755), textFile("file/f")))
	require.Empty(t, reason)
	require.Less(t, bytesDown, int64(40_000))
	reason, _ = onGzipBase("leaning", harness.Tar(textFile("file/f")))
	require.Equal(t, `rootless, "file/f": "file" is not a directory`, reason)
}

func TestToolsTakeALayerOfNoBytes(t *testing.T) {
	s := newScene(t)
	require.NoError(t, s.registry.PushImage("empty", ocispec.ImageConfig{}, nil, must(harness.BusyboxLayer())(t), nil, harness.Tar(textFile("etc/top"))))
	manifest := must(s.registry.Manifest("empty", "latest"))(t).Manifest
	manifest.Layers[2] = must(s.registry.PutBlob("empty", ocispec.MediaTypeImageLayer, nil))(t)
	require.NoError(t, s.registry.PutManifest("empty", "latest", manifest))

	layout := "oci:" + t.TempDir()
	require.Equal(t, convert(t, s.ref("empty"), s.ref("empty:lazy")), convert(t, s.ref("empty"), layout))
	converted := must(s.registry.Manifest("empty", "lazy"))(t)
	s.requireChunked(converted.Layers, s.diffIDsOf(converted)...)
	for _, source := range []string{s.ref("empty"), s.ref("empty:lazy"), layout} {
		require.Equal(t, "group passwd top", namesIn(t, source, "etc"))
		require.Empty(t, namesIn(t, "--layer=3", source))
		require.Equal(t, "etc/top\n", printed(t, "cat", source, "etc/top"))
		require.Equal(t, source != s.ref("empty"), reported[inspection](t, "inspect", source).Layers[2].Lazy)
		require.Contains(t, printed(t, "verify", source), "ok")
	}
	const step = "\nRUN cat /etc/top"
	require.True(t, must(s.stock().Build("FROM "+s.ref("empty:lazy")+step))(t).Printed("etc/top"))
	requireLazyHit(t, must(s.ours().Build("FROM "+s.ref("empty:lazy")+step))(t), "etc/top")
}
