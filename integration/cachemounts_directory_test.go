package integration

// A restored cache mount must behave like the plain directory that a warm stock builder has.

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func (f hostFiles) addFileOps(t *testing.T) {
	f["/usr/bin/fileops"] = must(host.Path(harness.FileOps))(t)
}

func (f hostFiles) addGit(t *testing.T) {
	for _, path := range []string{"/usr/bin/git", "/usr/bin/git-upload-pack", "/usr/bin/git-receive-pack"} {
		f.addProgram(t, path, path)
	}
}

// gitEnv makes commits depend only on their files.
var gitEnv = []string{
	"PATH=/usr/bin:/bin", "GIT_TEMPLATE_DIR=",
	"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=init.defaultBranch", "GIT_CONFIG_VALUE_0=main",
	"GIT_AUTHOR_NAME=a", "GIT_AUTHOR_EMAIL=a@example.com", "GIT_AUTHOR_DATE=2020-01-01T00:00:00Z",
	"GIT_COMMITTER_NAME=a", "GIT_COMMITTER_EMAIL=a@example.com", "GIT_COMMITTER_DATE=2020-01-01T00:00:00Z",
}

// privilegedCache keeps the cache of root builders apart from that of rootless ones.
func (s *scene) privilegedCache(rootful bool) string { return s.ref(fmt.Sprint("root-", rootful)) }

// extractingFlags imports and exports a cache, and has its mounts extracted.
func extractingFlags(ref string) []string {
	return append(harness.ExportFlags(ref, withMounts), "--import-cache", "type=registry,cache-mounts-extract=*,ref="+ref)
}

const lazily, byExtraction = "mounted lazily", "extracted"

func requireRestored(t *testing.T, build harness.Build, id, way string) {
	t.Helper()
	said := regexp.MustCompile(`lazylayer: .*"`+regexp.QuoteMeta(id)+`".*`).FindAllString(build.Progress, -1)
	require.Regexp(t, " starts from .* "+way, strings.Join(said, "\n"))
}

// directoryCase has a script for each of three builders. They run in turn in one mount, and stop at the first error.
type directoryCase struct {
	scripts [3]string
	// isInsecure lets the scripts mount filesystems.
	isInsecure bool
}

const (
	// sameFile checks that all its arguments name one file, which has no other names.
	sameFile = `same() { test $(stat -c %d:%i "$@" | uniq | wc -l) = 1; test $(stat -c %h $1) = $#; stat -c '%n %s %a' "$@"; }; `
	// identities prints what tools such as git use to see that a file has not been replaced or changed.
	identities = `identities() { find tree | sort | xargs stat -c '%n %i %z %y'; }; `
	// overlay mounts an overlay at /m. Only the initial user namespace may use trusted attributes.
	overlay = `mkdir -p /m; option=$(grep -q 4294967295 /proc/self/uid_map || echo ,userxattr); ` +
		`mount -t overlay -o lowerdir=/c/lower,upperdir=/c/upper,workdir=/c/work$option overlay /m; cd /m; `
	showOverlay = `find . | sort; cat kept/file; cd /; umount /m; cd /c/upper; find . -type c | sort | xargs stat -c '%n %t:%T'`
)

var directoryCases = map[string]directoryCase{
	// git compares the inodes of each object and of the link that it has made to it.
	"git-clone": {scripts: [3]string{
		`git init -q /tmp/source; cd /tmp/source; seq 1000 > file; git add .; git commit -qm one; ` +
			`git clone -q --mirror . /c/mirror`,
		`git clone -q mirror second; git -C second fsck; git -C second log --oneline; stat -c %h mirror/objects/??/*`,
		`git clone -q mirror third; git -C second fsck; cmp second/file third/file; stat -c %h mirror/objects/??/*`,
	}},
	"new-link": {scripts: [3]string{
		`seq 100000 > a; mkdir dir`,
		sameFile + `ln a b; same a b; cp a b 2> /dev/null && exit 1; wc -l a b`,
		sameFile + `same a b; ln b dir/c; same a b dir/c; rm a; same b dir/c; wc -l b`,
	}},
	"write-to-link": {scripts: [3]string{
		`mkdir dir; echo one > a; ln a dir/b`,
		sameFile + `echo two >> a; chmod 600 a; cat dir/b; same a dir/b`,
		sameFile + `cat dir/b; echo three > dir/b; cat a; same a dir/b`,
	}},
	"move-link": {scripts: [3]string{
		`mkdir dir; echo one > a; ln a dir/b; ln a replaced`,
		sameFile + `mv a moved; echo other > new; mv new replaced; same moved dir/b; same replaced`,
		sameFile + `same moved dir/b; echo two >> moved; cat dir/b replaced`,
	}},
	"linked-symlink-and-fifo": {scripts: [3]string{
		`ln -s nowhere soft; mkfifo pipe; link soft soft2; link pipe pipe2`,
		sameFile + `same soft soft2; same pipe pipe2; link soft soft3; link pipe pipe3`,
		sameFile + `same soft soft2 soft3; same pipe pipe2 pipe3`,
	}},
	"rename-directory": {scripts: [3]string{
		`mkdir -p entry/sub other empty; seq 100000 > entry/sub/file; echo a > other/a`,
		`cd entry/sub; fileops rename /c/entry /c/other/damaged; wc -l file; pwd -P; mkdir /c/entry; find /c | sort`,
		`fileops rename other/damaged/sub empty; find . -type d | sort | xargs stat -c '%n %h'; md5sum empty/file`,
	}},
	"overlay-upper": {isInsecure: true, scripts: [3]string{
		`mkdir upper work lower; ` +
			`for d in kept one two three; do mkdir lower/$d; echo 0 > lower/$d/file; touch lower/$d.txt; done; ` +
			overlay + `rm -r one one.txt; mkdir one; touch one/new; ` + showOverlay,
		overlay + `rm -r two; mv two.txt moved; mkdir two; touch two/new; echo 2 >> kept/file; ` + showOverlay,
		overlay + `rm -r three; echo again > one.txt; echo 3 >> kept/file; ` + showOverlay,
	}},
	// The overlay is first mounted on a restored mount, so the case does not depend on stored whiteouts.
	"first-overlay-upper": {isInsecure: true, scripts: [3]string{
		`mkdir -p upper work lower/kept lower/gone; echo 0 > lower/kept/file; touch lower/gone/file`,
		overlay + `rm -r gone; echo 2 >> kept/file; ` + showOverlay,
		overlay + showOverlay,
	}},
	"far-times": {scripts: [3]string{
		`mkdir dir; touch file old; touch -d '2300-01-02 03:04:05' file dir; touch -d '1950-01-02 03:04:05' old`,
		`stat -c '%n %y' *; touch -d '2400-01-02 03:04:05' new old; stat -c '%n %y' new old`,
		`stat -c '%n %y' *`,
	}},
	"inodes-and-change-times": {scripts: [3]string{
		identities + `mkdir -p tree/dir; cd tree; seq 100000 > big; touch a b dir/c; ln a d; ln -s a e; cd ..; ` +
			`identities > list`,
		identities + `identities | diff list -; cd tree; mkdir new; touch new/f; chmod 600 b; echo x >> big; ` +
			`mv dir/c c; cd ..; identities > list; cut -d' ' -f2 list | sort -u | wc -l`,
		identities + `identities | diff list -; touch tree/g; identities | cut -d' ' -f2 | sort -u | wc -l`,
	}},
	"change-time-moves": {scripts: [3]string{
		`for f in write chmod link rename; do echo 1 > $f; done`,
		`stat -c '%n %z' * > /tmp/old; sleep 0.1; printf 2 | dd of=write conv=notrunc 2> /dev/null; ` +
			`chmod 644 chmod; ln link .link; mv rename .rename; mv .rename rename; ` +
			`stat -c '%n %z' * > /tmp/new; sort /tmp/old /tmp/new | uniq -d`,
		`cat *`,
	}},
	// The first write crosses from one chunk into the next.
	"shared-map": {scripts: [3]string{
		`seq 200000 > file; cp file copy`,
		`fileops map file 262140 second-builder grep -c second-builder file; md5sum file`,
		`md5sum file; fileops map copy 600000 ...... ` +
			`sh -c 'printf pwrite | dd of=copy bs=1 seek=600000 conv=notrunc 2> /dev/null'`,
	}},
}

// directorySteps has a step for each case. Each has a mount of its own, and starts its lines with the case's name.
func directorySteps(builder int) (steps string) {
	for _, name := range slices.Sorted(maps.Keys(directoryCases)) {
		c, security := directoryCases[name], ""
		if c.isInsecure {
			security = "--security=insecure"
		}
		script := fmt.Sprintf("(set -e; cd /c; %s); echo builder %d exits with $?", c.scripts[builder], builder)
		steps += fmt.Sprintf("RUN %s --mount=type=tmpfs,target=/tmp --mount=type=cache,target=/c,id=%s <<'EOF'\n", security, name) +
			fmt.Sprintf("{ %s; } 2>&1 | sed 's/^/%s /'\nEOF\n", script, name)
	}
	return steps
}

// The cases share their builds, because starting the daemons takes longer than the scripts.
func TestARestoredMountIsLikeADirectory(t *testing.T) {
	s := newScene(t)
	files := hostFiles{}
	files.addFileOps(t)
	files.addGit(t)
	from, allow := s.pushToolchain(files.layer(t), gitEnv...), []string{"--allow", "security.insecure"}
	for name, rootful := range privileges() {
		s.run(name, func(s *scene) {
			warm := start(s.T, harness.DaemonOptions{Program: harness.Buildkitd, Rootful: rootful, Flags: insecureFlags})
			var stocks, ours [3]harness.Build
			for i := range ours {
				stocks[i] = must(warm.Build(from+directorySteps(i), allow...))(s.T)
				daemon := start(s.T, harness.DaemonOptions{Rootful: rootful, Flags: insecureFlags})
				flags := append(harness.CacheFlags(s.privilegedCache(rootful), withMounts), allow...)
				ours[i] = s.buildAndStop(daemon, stocks[i].Dockerfile, flags...)
			}
			for id := range directoryCases {
				s.Run(id, func(t *testing.T) {
					for i, stock := range stocks {
						success := fmt.Sprintf("builder %d exits with 0", i)
						require.Contains(t, linesAfter(id, stock), success, "the script is wrong")
					}
					for i, build := range ours {
						if i > 0 {
							requireRestored(t, build, id, lazily)
						}
						require.Equal(t, linesAfter(id, stocks[i]), linesAfter(id, build), "on builder %d", i)
					}
				})
			}
		})
	}
}

// concurrentSteps has two steps that take turns through the names of files in the mount. The first holds three locks
// and a map, while the second tries the locks, and reads and writes the mapped bytes.
const concurrentSteps = `
COPY --chmod=755 <<'EOF' /usr/bin/turn
#!/bin/sh
touch $1
exec timeout 120 sh -c "until test -e $2; do sleep 0.05; done"
EOF
FROM build AS holder
RUN --mount=type=cache,target=/c set -e; cd /c; \
    fileops lock flock flock fileops lock fcntl fcntl fileops lock ofd ofd \
    fileops map mapped 262140 holder turn held tried > /tmp/log; echo saw $(cat /tmp/log)
FROM build AS other
RUN --mount=type=cache,target=/c set -e; cd /c; turn started held; \
    for kind in flock fcntl ofd; do echo saw $kind $(fileops trylock $kind $kind); done; \
    echo saw a link $(fileops trylock flock link); echo saw a free file $(fileops trylock flock mapped); \
    echo saw the file has $(dd if=mapped bs=1 skip=262140 count=6); printf second | dd of=mapped bs=1 seek=262140 conv=notrunc; \
    touch tried; for kind in flock fcntl ofd; do timeout 120 fileops lock $kind $kind echo saw $kind released; done
FROM build
RUN --mount=from=holder,target=/holder --mount=from=other,target=/other true
`

func TestConcurrentStepsShareTheLocksAndMapsOfARestoredMount(t *testing.T) {
	s := newScene(t)
	files := hostFiles{}
	files.addFileOps(t)
	from := s.pushToolchain(files.layer(t), "PATH=/usr/bin:/bin")
	fill := from + plainMountStep("echo 1 | tee flock fcntl ofd; ln flock link; seq 200000 > mapped")
	want := []string{
		"flock EAGAIN", "fcntl EAGAIN", "ofd EAGAIN", "a link EAGAIN", "a free file ok", "the file has holder",
		"the map has second", "flock released", "fcntl released", "ofd released",
	}
	for name, rootful := range privileges() {
		s.run(name, func(s *scene) {
			options, flags := harness.DaemonOptions{Rootful: rootful}, harness.CacheFlags(s.privilegedCache(rootful), withMounts)
			s.buildAndStop(start(s.T, options), fill, flags...)
			build := s.buildAndStop(start(s.T, options), from+concurrentSteps, flags...)
			requireRestored(s.T, build, "/c", lazily)
			require.ElementsMatch(s, want, linesAfter("saw", build))
		})
	}
}
