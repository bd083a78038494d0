package integration

// These tests count what moves when a step uses a small part of a restored cache mount.

import (
	"fmt"
	"net/http"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// plainMountStep is a step that, unlike mountStep, reads nothing but what its commands read.
func plainMountStep(commands string) string {
	return "RUN --mount=type=cache,target=/c set -e; cd /c; " + commands + "\n"
}

// countedBuild builds on a new daemon, whose mount must be lazy. It returns the bytes that the daemon requested from
// the mount's blobs, and all the bytes that it sent.
func (s *scene) countedBuild(dockerfile string) (build harness.Build, down, up int64) {
	s.Helper()
	blobs := s.storedMounts("cache")[0].Blobs
	s.link.TakeTraffic()
	build = s.buildAndStop(s.ours(), dockerfile, s.cacheFlags(withMounts)...)
	requireRestored(s.T, build, "/c", lazily)
	traffic := s.link.TakeTraffic()
	for _, request := range traffic.Requests {
		blob := digest.Digest(path.Base(request.URI))
		if request.Method != http.MethodGet || !slices.Contains(blobs, blob) {
			continue
		}
		for span := range strings.SplitSeq(strings.TrimPrefix(request.Range, "bytes="), ",") {
			first, last := int64(0), must(os.Stat(s.registry.BlobPath(blob)))(s.T).Size()-1
			_, _ = fmt.Sscanf(span, "%d-%d", &first, &last) // an end that is left out is the blob's
			down += last + 1 - first
		}
	}
	require.Positive(s, down, "the listing at least must be counted")
	return build, down, traffic.BytesUp
}

func TestOneNewRowMovesLittleOfALargeDatabase(t *testing.T) {
	s := newScene(t)
	files := hostFiles{}
	files.addProgram(t, "/usr/bin/sqlite3", "/usr/bin/sqlite3")
	from := s.pushToolchain(files.layer(t), "PATH=/usr/bin:/bin")
	query := func(sql string) string {
		return from + plainMountStep(`sqlite3 db "`+sql+`" > /tmp/log; sed 's/^/saw /' /tmp/log`)
	}
	fill := query("create table t(id integer primary key, data); " +
		"insert into t select value, randomblob(1000) from generate_series(1, 30000)")
	s.buildAndStop(s.ours(), fill, s.cacheFlags(withMounts)...)
	require.Greater(t, s.storedMounts("cache")[0].StoredSize, int64(30_000_000))
	for _, id := range []int{30001, 30002} {
		_, down, up := s.countedBuild(query(fmt.Sprintf("insert into t values(%d, randomblob(1000))", id)))
		require.Less(t, down, int64(2_000_000))
		require.Less(t, up, int64(2_000_000))
	}
	build, _, _ := s.countedBuild(query("pragma integrity_check; select count(*), sum(length(data)) from t"))
	require.Equal(t, []string{"ok", "30002|30002000"}, linesAfter("saw", build))
}

// noContent is room for a listing, a manifest and the requests' headers. It is less than any one file of these tests.
const noContent int64 = 150_000

// The steps sleep to give a prefetch the time to show.
func TestListingAMountFetchesNoContent(t *testing.T) {
	s := newScene(t)
	fill := plainMountStep("for i in $(seq 100); do head -c 400000 /dev/urandom > $i; done")
	s.buildAndStop(s.ours(), s.onBase(fill), s.cacheFlags(withMounts)...)
	build, down, up := s.countedBuild(s.onBase(plainMountStep("echo saw $(ls -l | grep -c ' 400000 '); sleep 1")))
	require.Equal(t, []string{"100"}, linesAfter("saw", build))
	require.Less(t, down, noContent)
	require.Less(t, up, noContent)
}

func TestChangingOnlyAttributesMovesNoContent(t *testing.T) {
	s := newScene(t)
	fill := plainMountStep("mkdir dir; for i in $(seq 10); do head -c $((i * 400000)) /dev/urandom > dir/$i; done; " +
		"md5sum dir/* > sums")
	s.buildAndStop(s.ours(), s.onBase(fill), s.cacheFlags(withMounts)...)
	change := plainMountStep("find . -exec touch -d '2031-02-03 04:05:06' {} +; chmod -R 750 .; chown -R 12:34 .; sleep 1")
	_, down, up := s.countedBuild(s.onBase(change))
	require.Less(t, down, noContent)
	require.Less(t, up, noContent)
	build, _, _ := s.countedBuild(s.onBase(plainMountStep("md5sum -c sums; stat -c 'saw %a %u:%g %y' dir dir/* | uniq")))
	require.Equal(t, []string{"750 12:34 2031-02-03 04:05:06.000000000 +0000"}, linesAfter("saw", build))
}

func TestASparseFileKeepsItsHoles(t *testing.T) {
	t.Parallel()
	for name, size := range map[string]int64{"512 MB": 512 << 20, "64 GB": 64 << 30} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			create := func(file string) string {
				const script = "truncate -s %d %s; printf sparse | dd of=%[2]s bs=1 seek=%d conv=notrunc; sync %[2]s; "
				return fmt.Sprintf(script, size, file, size/2)
			}
			show := fmt.Sprintf(`for f in *; do echo saw $f $(stat -c %%s $f) $(du -k $f | cut -f1) `+
				`$(dd if=$f bs=1 skip=%d count=8 | tr '\0' .) $(tail -c 2 $f | tr '\0' .); done`, size/2-1)
			saw := func(file string) string { return fmt.Sprintf("%s %d 4 .sparse. ..", file, size) }
			both := []string{saw("first"), saw("second")}
			capped := harness.CacheFlags(s.ref("cache"), withMounts+",cache-mounts-max-size=4MiB")
			for i, builder := range []struct {
				commands, way string
				flags, want   []string
			}{
				{create("first") + show, "", capped, []string{saw("first")}},
				{create("second") + show, lazily, capped, both},
				{show, lazily, capped, both},
				{": another step; " + show, byExtraction, extractingFlags(s.ref("cache")), both},
			} {
				daemon := s.ours()
				build := must(daemon.Build(s.onBase(plainMountStep(builder.commands)), builder.flags...))(t)
				if i > 0 {
					requireRestored(t, build, "/c", builder.way)
				}
				require.Equal(t, builder.want, linesAfter("saw", build))
				require.Less(t, must(host.DiskUsed(daemon))(t), int64(100<<20))
				require.NoError(t, daemon.Stop())
				stored := s.storedMounts("cache")
				require.Len(t, stored, 1, build.Progress)
				require.Less(t, stored[0].StoredSize, noContent)
			}
		})
	}
}
