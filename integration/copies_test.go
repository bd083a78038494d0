package integration

// These tests use COPY --from and RUN --mount=from on stages whose layers are mounted with FUSE, or have just been made.

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/index"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// pushTrees pushes an image whose directories are large enough for a bulk copy.
// Some directories contain entries that prevent a bulk copy.
func (s *scene) pushTrees() {
	dirs := func(names ...string) (entries []harness.TarEntry) {
		for _, name := range names {
			entries = append(entries, harness.Dir(name, 0o755))
		}
		return entries
	}
	special := func(kind byte, name, target string) harness.TarEntry {
		return harness.TarEntry{Header: tar.Header{Typeflag: kind, Name: name, Linkname: target, Mode: 0o644}}
	}
	owned, shared := harness.File("src/plain/owned", 0o6755, []byte("owned")), harness.Dir("src/plain/shared", 0o3775)
	owned.Uid, owned.Gid, shared.Gid = 12, 34, 56
	lower := append(dirs("src", "src/plain", "src/plain/deep", "src/linked", "src/marked", "src/piped", "src/changed", "src/replaced", "etc"), shared, owned,
		harness.Dir("src/plain/empty", 0o500), harness.File("src/plain/none", 0, nil), harness.File("src/plain/large", 0o644, harness.Content(3, 3<<20)),
		harness.File("src/plain/\xff\n", 0o644, []byte("odd")), harness.Symlink("src/plain/link", "../linked/0.js"), harness.Symlink("src/plain/broken", "/nowhere"),
		withXattrs(textFile("src/marked/noted"), "user.note", "kept"), special(tar.TypeFifo, "src/piped/pipe", ""),
		harness.Symlink("via", "/src/plain"), harness.File("etc/passwd", 0o644, []byte("root:x:0:0::/:\napp:x:77:88::/:\n")))
	for _, dir := range []string{"plain", "plain/deep", "plain/shared", "linked", "marked", "piped", "changed", "replaced"} {
		for i := range 40 {
			lower = append(lower, textFile(fmt.Sprintf("src/%s/%d.js", dir, i)))
		}
	}
	lower = append(lower, special(tar.TypeLink, "src/linked/hard", "src/linked/1.js"), special(tar.TypeLink, "src/outside", "src/linked/2.js"))
	upper := append(dirs("src", "src/changed", "src/replaced"), harness.File("src/changed/.wh.1.js", 0o644, nil), harness.File("src/changed/2.js", 0o600, []byte("new")),
		harness.File("src/replaced/.wh..wh..opq", 0o644, nil), textFile("src/replaced/only"))
	for _, layer := range [][]harness.TarEntry{lower, upper} {
		for i := range layer {
			layer[i].ModTime = time.Unix(1_000_000+int64(i), 0)
		}
	}
	s.pushLazy("trees", harness.Tar(lower...), harness.Tar(upper...))
}

// layerFiles describes the files in each layer of a pushed image.
// Modification times are capped, so that times from the current clock compare equal.
func (s *scene) layerFiles(repository string) (lines []string) {
	for i, layer := range s.layersOf(repository) {
		unpacked := index.Decompress(bytes.NewReader(must(os.ReadFile(s.registry.BlobPath(layer.Digest)))(s.T)))
		for archive := tar.NewReader(unpacked); ; {
			h, err := archive.Next()
			if errors.Is(err, io.EOF) {
				break
			}
			require.NoError(s, err)
			lines = append(lines, fmt.Sprintf("%d %c %q %q %o %d:%d %d %v %s", i, h.Typeflag, h.Name, h.Linkname, h.Mode, h.Uid, h.Gid,
				min(h.ModTime.Unix(), 2_000_000), h.PAXRecords, must(digest.FromReader(archive))(s.T)))
		}
		require.NoError(s, unpacked.Close())
	}
	return lines
}

const copies = `
COPY --from=stage /src /all
COPY --from=stage /src/plain/ /a/b/c/
COPY --from=stage --chown=app /src /owned
COPY --from=stage --chown=5:6 /via /by-link
COPY --from=stage --chmod=750 /src/plain /mode
COPY --from=stage /src/linked /all/plain
COPY --from=stage /src /base
COPY --from=stage /src/plain /base-link
COPY --from=stage /src/plain/large /src/changed/2.js /files/
COPY --from=stage /src/*/1*.js /wild/
COPY --from=stage /via/[1-3]*.js /src/marke? /src/changed/2.js /classes/
COPY --from=stage /src[^x]pl*/1*.js /src/plain/\\?* /odd-patterns/
COPY --from=stage /src/plain/lin* /src/none* /links/
COPY --from=stage /vi* /linked-dir/
COPY --from=stage --exclude=1* /s*/p*n /both/
COPY --from=stage --exclude=**/2* /src /excluded
COPY --from=stage --parents /src/./plain/deep /parents/
COPY --from=stage --link /src /linked
COPY --from=stage / /root-copy
RUN --mount=from=stage,source=/src,target=/m cat /m/changed/* | md5sum > /sum
RUN --mount=from=stage,source=/via,target=/m ls /m > /names
RUN --mount=from=nothing,target=/m ls /m > /nothing
RUN --mount=from=stage,target=/m ls /m/src > /top
`

func TestCopiesFromAStageAndTheirKeysAreAsInStock(t *testing.T) {
	s := newScene(t)
	s.pushTrees()
	for name, stageSteps := range map[string]string{
		"lazy":         "",
		"just-made":    "RUN cp -a /src /made && rm -r /src && mv /made /src && find /src -exec touch -h -d @7 {} +\n",
		"one-layer":    "FROM scratch AS stage\nCOPY --from=0 / /\n",
		"under-a-step": "RUN cd /src && rm -r plain/deep changed/3.js && chmod 600 plain/4.js && mkdir plain/deep && echo x > plain/deep/x && touch -d @5 plain/deep/x\n",
	} {
		s.run(name, func(s *scene) {
			// The variant changes the stage's cache key, so the copies can be hits only through the files' contents.
			dockerfile := func(variant int) string {
				stage := fmt.Sprintf("FROM %s AS stage\n%sRUN true %d\n", s.ref("trees"), stageSteps, variant)
				if strings.HasPrefix(stageSteps, "FROM") {
					stage = fmt.Sprintf("FROM %s\nRUN true %d\n%s", s.ref("trees"), variant, stageSteps)
				}
				return stage + "FROM scratch AS nothing\n" + s.onBase("RUN mkdir /etc/x && ln -s etc/x /base-link && echo app:x:77:88::/: >> /etc/passwd", copies)
			}
			stocks, ours := name+"-stocks", name+"-ours"
			s.buildAndStop(s.stock(), dockerfile(1), append(harness.ExportFlags(s.ref(stocks+"-cache"), usersFlags), pushTo(s.ref(stocks))...)...)
			daemon := s.ours()
			build := s.buildAndStop(daemon, dockerfile(1), append(harness.ExportFlags(s.ref(ours+"-cache"), chunked), pushTo(s.ref(ours))...)...)
			require.False(s, build.Extracted(), build.Progress)
			require.NotContains(s, daemon.Log(), "one by one")
			require.DirExists(s, daemon.StateDir+"/lazylayer-v1/copy-markers", "only a copy with covers creates it")
			require.Equal(s, s.layerFiles(stocks), s.layerFiles(ours))
			require.Empty(s, must(filepath.Glob(daemon.StateDir+"/*/copy-markers/*"))(s.T))

			for cache, importer := range map[string]*harness.Daemon{stocks: s.ours(), ours: s.stock()} {
				s.buildAndStop(importer, dockerfile(2), append(harness.ImportFlags(s.ref(cache+"-cache")), pushTo(s.ref(name+"-again"))...)...)
				want, got := must(s.registry.Manifest(cache, "latest"))(s.T), must(s.registry.Manifest(name+"-again", "latest"))(s.T)
				require.Equal(s, s.diffIDsOf(want), s.diffIDsOf(got), "from %s", cache)
				require.Equal(s, s.createdOf(want), s.createdOf(got), "every step of the last stage must be a hit in %s", cache)
			}
		})
	}
}

// createdOf returns the time at which each step of an image ran. A cache hit preserves these times.
func (s *scene) createdOf(image harness.Manifest) (times []string) {
	for _, step := range decode[ocispec.Image](s.T, must(os.ReadFile(s.registry.BlobPath(image.Config.Digest)))(s.T)).History {
		times = append(times, step.Created.String())
	}
	return times
}

func TestACopysFilesAreFetchedTogether(t *testing.T) {
	s := newScene(t)
	entries := []harness.TarEntry{harness.Dir("src", 0o755)}
	for i := range 2000 { // the tar's order differs from that of a directory walk
		entries = append(entries, harness.File(fmt.Sprintf("src/%d", i*733%2000), 0o644, harness.Content(uint64(i), 10_000)))
	}
	s.pushLazy("many", harness.Tar(append(entries, harness.File("unread", 0o644, harness.Content(1, 30<<20)))...))
	layer := s.layersOf("many")[1]
	for _, use := range []string{"COPY --from=stage /src /src\nRUN ls /src | wc -l", "RUN --mount=from=stage,source=/src,target=/src ls /src | wc -l"} {
		s.link.TakeTraffic()
		require.True(t, s.buildAndStop(s.ours(), "FROM "+s.ref("many")+" AS stage\n"+s.onBase(use)).Printed("2000"))
		traffic := s.link.TakeTraffic()
		requests := slices.DeleteFunc(traffic.Requests, func(r harness.Request) bool { return !strings.Contains(r.URI, layer.Digest.Encoded()) })
		require.Less(t, len(requests), 16, use)
		require.Less(t, traffic.BytesDown, layer.Size/2+sizeOf(s.layersOf("base"))+2<<20, use)
	}
}

// A wildcard that listed the whole stage would save a record of each file, for every COPY.
func TestWildcardsSaveNothingForTheFilesThatTheyDoNotCopy(t *testing.T) {
	s := newScene(t)
	entries := []harness.TarEntry{harness.Dir("src", 0o755), harness.Dir("src/many", 0o755)}
	steps := ""
	for i := range 10 {
		entries, steps = append(entries, textFile(fmt.Sprintf("src/%d.json", i))), steps+fmt.Sprintf("COPY --from=0 /src/%d*.json /\n", i)
	}
	for i := range 20_000 {
		entries = append(entries, harness.File(fmt.Sprint("src/many/", i), 0o644, nil))
	}
	daemon := s.ours()
	build := s.buildAndStop(daemon, s.pushLazy("many", harness.Tar(entries...))+s.onBase(steps, "RUN cat /9.json"))
	require.True(t, build.Printed("src/9.json"), build.Progress)
	require.NotContains(t, daemon.Log(), "one by one")
	databases := must(filepath.Glob(daemon.StateDir + "/lazylayer-v1/*/metadata_v2.db"))(t)
	require.Less(t, must(os.Stat(databases[0]))(t).Size(), int64(400_000))
}

// BuildKit follows these links although the kernel would not, so they lead to files that a pattern does not seem to need.
func TestAPatternFollowsBrokenLinksAsInStock(t *testing.T) {
	s := newScene(t)
	stock, ours := s.stock(), s.ours()
	for version := range 2 {
		stage := fmt.Sprintf("RUN mkdir -p /real/deep && echo saw %d > /real/deep/f && ", version) +
			"ln -s missing/../real /link && ln -s real/deep/f/ /slashed\n"
		for _, source := range []string{"/link/*", "/lin*", "--exclude=none /link/deep", "/slashe?"} {
			dockerfile := s.onBase(stage) + s.onBase("COPY --from=0 "+source+" /out/\n", "RUN find /out -type f | xargs cat # "+source)
			want := linesAfter("saw", must(stock.Build(dockerfile))(t))
			require.Equal(t, []string{fmt.Sprint(version)}, want, source)
			require.Equal(t, want, linesAfter("saw", must(ours.Build(dockerfile))(t)), source)
		}
	}
}
