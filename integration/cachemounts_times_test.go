package integration

// Tools that compare times must never take what another commit left in a cache mount for current.
// Fresh stock is the oracle here, because a builder that keeps its disk has that fault too.

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/harness"
)

var anHourAgo = time.Now().Add(-time.Hour)

// checkout returns the flags for a context whose files all have the given time.
// A text that starts with "-> " makes a symlink.
func checkout(t *testing.T, date time.Time, files map[string]string) []string {
	dir := t.TempDir()
	for name, text := range files {
		path := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		if target, isLink := strings.CutPrefix(text, "-> "); isLink {
			require.NoError(t, os.Symlink(target, path))
		} else {
			require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
		}
	}
	times := slices.Repeat([]unix.Timespec{unix.NsecToTimespec(date.UnixNano())}, 2)
	require.NoError(t, filepath.WalkDir(dir, func(path string, _ os.DirEntry, _ error) error {
		return unix.UtimesNanoAt(unix.AT_FDCWD, path, times, unix.AT_SYMLINK_NOFOLLOW)
	}))
	return []string{"--local", "context=" + dir}
}

func contextDir(flags []string) string { return strings.TrimPrefix(flags[1], "context=") }

// commit returns a context whose main.c has the given word. Its Makefile prints which outputs it makes.
func commit(t *testing.T, date time.Time, word string) []string {
	return checkout(t, date, map[string]string{"main.c": word + "\n", "lib.c": "lib\n", "Makefile": `all: /t/app /t/lib
/t/app: main.c; @cp $< $@ && echo did app
/t/lib: lib.c; @cp $< $@ && echo did lib
`})
}

func (s *scene) withMake() (from string) {
	files := hostFiles{}
	files.addProgram(s.T, "/usr/bin/make", "/usr/bin/make")
	return s.pushToolchain(files.layer(s.T), "PATH=/usr/bin:/bin") + "WORKDIR /src\n"
}

const (
	runMake    = "--mount=type=cache,target=/t make -s && echo saw $(cat /t/app)\n"
	copyToMake = "COPY . .\nRUN " + runMake
)

// requireSaw builds on a new daemon, and checks what the step found in its output.
func (s *scene) requireSaw(want string, options harness.DaemonOptions, dockerfile string, flags ...[]string) harness.Build {
	s.Helper()
	build := s.buildAndStop(start(s.T, options), dockerfile, slices.Concat(flags...)...)
	require.Equal(s, []string{want}, linesAfter("saw", build), build.Progress)
	return build
}

func TestAChangedInputIsNewerThanARestoredMount(t *testing.T) {
	s := newScene(t)
	from, lazy := s.withMake(), harness.DaemonOptions{}
	run := func(name string, test func(s *scene, flags []string)) {
		s.run(name, func(s *scene) { test(s, harness.CacheFlags(s.ref(strings.ReplaceAll(name, " ", "-")), withMounts)) })
	}
	for name, c := range map[string]struct {
		options harness.DaemonOptions
		steps   string
	}{
		"an old checkout": {lazy, copyToMake},
		"a bind mount":    {lazy, "RUN --mount=target=. " + runMake},
		"a linked copy":   {lazy, "COPY --link Makefile /src/\nCOPY --link *.c /src/\nRUN " + runMake},
		"an owned mount":  {harness.DaemonOptions{Rootful: os.Geteuid() == 0}, strings.Replace(copyToMake, "/t ", "/t,uid=12 ", 1)},
		"no fuse":         {lazinessOff, copyToMake},
		"no overlay":      {harness.DaemonOptions{Config: "[worker.oci]\nsnapshotter = 'native'\n"}, copyToMake},
	} {
		run(name, func(s *scene, flags []string) {
			for _, word := range []string{"one", "two"} { // the same size and the same time
				s.requireSaw(word, c.options, from+c.steps, commit(s.T, anHourAgo, word), flags)
			}
		})
	}
	run("a copy that is a hit", func(s *scene, flags []string) {
		s.requireSaw("one", lazy, from+copyToMake, commit(s.T, time.Now(), "one"), flags)
		other := s.ref("other")
		s.buildAndStop(s.ours(), from+"COPY . .\n", append(commit(s.T, anHourAgo, "two"), harness.ExportFlags(other, chunked)...)...)
		s.requireSaw("two", lazy, from+copyToMake, commit(s.T, time.Now().Add(time.Minute), "two"), flags, harness.ImportFlags(other))
	})
	run("a file that was hidden", func(s *scene, flags []string) {
		s.requireSaw("one", lazy, from+"COPY . .\nRUN echo one > main.c\nRUN "+runMake, commit(s.T, anHourAgo, "two"), flags)
		s.requireSaw("two", lazy, from+copyToMake, commit(s.T, anHourAgo, "two"), flags)
	})
	run("another directory of one context", func(s *scene, flags []string) {
		context := checkout(s.T, anHourAgo, map[string]string{"one/main.c": "one", "two/main.c": "two"})
		for _, word := range []string{"one", "two"} {
			s.requireSaw(word, lazy, from+"COPY . /all\nFROM "+s.ref("base")+"\nRUN --mount=from=build,source=/all/"+word+",target=/in "+
				"--mount=type=cache,target=/t [ -e /t/app -a ! /in/main.c -nt /t/app ] || cp /in/main.c /t/app; echo saw $(cat /t/app)\n", context, flags)
		}
	})
	run("a symlink to an old file", func(s *scene, flags []string) {
		context := checkout(s.T, anHourAgo, map[string]string{"one": "one", "two": "two", "Makefile": "/t/app: main.c; @cp $< $@"})
		for _, word := range []string{"one", "two"} {
			s.requireSaw(word, lazy, from+"COPY . .\nRUN ln -s "+word+" main.c\nRUN "+runMake, context, flags)
		}
	})
	run("a writer whose clock was ahead", func(s *scene, flags []string) {
		postdate := "RUN --mount=type=cache,target=/t touch -d @$(($(date +%s) + 9000)) /t/app\n"
		s.requireSaw("one", lazy, from+copyToMake+postdate, commit(s.T, time.Now(), "one"), flags)
		s.requireSaw("two", lazy, from+copyToMake, commit(s.T, time.Now().Add(time.Minute), "two"), flags)
	})
	run("a commit that an earlier step only looked at", func(s *scene, flags []string) {
		s.requireSaw("one", lazy, from+copyToMake, commit(s.T, anHourAgo, "one"), flags)
		s.requireSaw("one", lazy, from+"RUN true\nCOPY . .\nRUN --mount=type=cache,target=/t echo saw $(cat /t/app)\n", commit(s.T, time.Now().Add(time.Minute), "two"), flags)
		s.requireSaw("two", lazy, from+copyToMake, commit(s.T, anHourAgo, "two"), flags)
	})
	// The inputs of npm's cache are not recorded, so this mount is stored as the last release stored all mounts.
	run("a mount without a record", func(s *scene, flags []string) {
		s.buildAndStop(s.ours(), from+"RUN --mount=type=cache,id=/t,target=/root/.npm cd /root/.npm && echo one > app && echo lib > lib && echo kept > other\n", flags...)
		build := s.requireSaw("two", lazy, from+copyToMake+"RUN --mount=type=cache,target=/t echo found $(cat /t/other)\n", commit(s.T, anHourAgo, "two"), flags)
		require.Equal(s, []string{"kept"}, linesAfter("found", build))
	})
	for _, second := range []int64{0, 1} {
		run(fmt.Sprint("files that are all dated ", second), func(s *scene, flags []string) {
			s.requireSaw("one", lazy, from+copyToMake, commit(s.T, time.Unix(second, 0), "one"), flags)
			build := s.requireSaw("two", lazy, from+copyToMake, commit(s.T, time.Unix(second, 0), "two"), flags)
			require.Equal(s, second == 0, strings.Contains(build.Progress, "starts empty, so that nothing in it looks up to date"), build.Progress)
		})
	}
	run("a source in a mount from another import", func(s *scene, flags []string) {
		step := func(word, comment string) string {
			return from + "RUN --mount=type=cache,target=/a --mount=type=cache,target=/t [ -e /a/main.c ] || echo " + word + " > /a/main.c; " +
				"[ -e /t/app -a ! /a/main.c -nt /t/app ] || cp /a/main.c /t/app; echo saw $(cat /t/app) # " + comment + "\n"
		}
		sources := s.ref("sources")
		s.requireSaw("two", lazy, step("two", ""), harness.ExportFlags(sources, withMounts+",cache-mounts-include=/a"))
		s.requireSaw("one", lazy, step("one", ""), flags)
		s.requireSaw("one", lazy, step("six", "two mounts that fit are kept"), flags)
		s.requireSaw("two", lazy, step("two", "again"), harness.ImportFlags(sources), flags)
	})
	run("builds that overlap", func(s *scene, flags []string) {
		daemon := s.ours()
		var otherErr error
		other := midStep(s.T, func() {
			_, otherErr = daemon.Build(from+copyToMake, append(commit(s.T, anHourAgo, "one"), flags...)...)
		})
		build := must(daemon.Build(from+"RUN "+other+"\n"+copyToMake, append(commit(s.T, anHourAgo.Add(time.Second), "two"), flags...)...))(s.T)
		require.NoError(s, otherErr)
		require.Equal(s, []string{"two"}, linesAfter("saw", build))
	})
	run("one daemon", func(s *scene, flags []string) {
		s.requireSaw("one", lazy, from+copyToMake, commit(s.T, anHourAgo, "one"), flags)
		state := harness.DaemonOptions{Dir: tempDir(s.T)}
		s.requireSaw("one", state, from+"COPY . .\nRUN --mount=type=cache,target=/t echo saw $(cat /t/app)\n", commit(s.T, anHourAgo, "two"), flags)
		// These builds have no cache flags, and each comes after a restart. BuildKit would not send a changed file again
		// if it had the same size and time.
		s.requireSaw("two", state, from+copyToMake, commit(s.T, anHourAgo, "two"))
		s.requireSaw("three", state, from+copyToMake, commit(s.T, anHourAgo, "three"))
	})
}

var commitHistories = flag.Int("histories", 2, "how many random histories TestEachCommitOfARandomHistoryIsBuilt plays")

// Each commit has three files, each with one of two contents and one of four times, and arrives in one of four ways.
func TestEachCommitOfARandomHistoryIsBuilt(t *testing.T) {
	s := newScene(t)
	from := s.withMake()
	const makefile = "/t/all: /t/a /t/b /t/c; @cat $^ > $@\n/t/%: %.c; @cp $< $@\n"
	arrivals := []string{"COPY . .\nRUN ", "COPY a.c .\nCOPY --link . /src\nRUN ", "RUN --mount=target=. ",
		"COPY Makefile a.c ./\nRUN --mount=type=cache,target=/t make -s /t/a\nCOPY . .\nRUN "}
	for seed := range uint64(*commitHistories) {
		s.run(fmt.Sprint("seed ", seed), func(s *scene) {
			random, flags := rand.New(rand.NewPCG(seed, 0)), harness.CacheFlags(s.ref(fmt.Sprint("cache", seed)), withMounts)
			for i := range 10 {
				context, want := checkout(s.T, anHourAgo, map[string]string{"Makefile": makefile}), ""
				for _, name := range []string{"a", "b", "c"} {
					path, text := contextDir(context)+"/"+name+".c", fmt.Sprint(name, random.IntN(2))
					date := []time.Time{time.Unix(1e9, 0), anHourAgo, anHourAgo.Add(time.Minute), time.Now()}[random.IntN(4)]
					require.NoError(s, errors.Join(os.WriteFile(path, []byte(text), 0o644), os.Chtimes(path, date, date)))
					want += text
				}
				step := fmt.Sprintf("--mount=type=cache,target=/t make -s && echo saw $(cat /t/all) # %d\n", i)
				options := []harness.DaemonOptions{{}, {}, lazinessOff}[random.IntN(3)]
				s.requireSaw(want, options, from+arrivals[random.IntN(len(arrivals))]+step, context, flags)
			}
		})
	}
}

func TestAnInputThatHasNotChangedBuildsNothingAgain(t *testing.T) {
	s := newScene(t)
	dockerfile, flags, lazy := s.withMake()+"COPY lib.c .\n"+copyToMake, s.cacheFlags(withMounts), harness.DaemonOptions{}
	edited := func(word string, date time.Time) []string {
		context := commit(t, anHourAgo, word)
		require.NoError(t, os.Chtimes(contextDir(context)+"/main.c", date, date))
		return context
	}
	s.requireSaw("one", lazy, dockerfile, commit(t, anHourAgo, "one"), flags)

	build := s.requireSaw("two", lazy, dockerfile, edited("two", anHourAgo.Add(time.Minute)), flags)
	require.Equal(t, []string{"app"}, linesAfter("did", build))
	require.Regexp(t, `(?s)mounted lazily.*cache mount "/t" is made older than "/src/main.c"`, build.Progress)

	build = s.requireSaw("six", lazy, dockerfile, edited("six", time.Now().Add(time.Second)), flags)
	require.Equal(t, []string{"app"}, linesAfter("did", build))
	require.NotContains(t, build.Progress, "is made older")

	build = s.requireSaw("six", lazy, strings.Replace(dockerfile, "make -s", "make  -s", 1), edited("six", time.Now()), flags)
	require.NotContains(t, build.Progress, "is made older", "every layer is a hit")
}

func TestAStepWaitsForAMountWhoseTimesMustChange(t *testing.T) {
	s := newScene(t)
	from, daemon := s.withMake(), s.ours()
	s.requireSaw("one", harness.DaemonOptions{}, from+copyToMake, commit(t, anHourAgo, "one"), s.cacheFlags(withMounts))
	var second sync.WaitGroup
	var build harness.Build
	var err error
	startSecond := midStep(t, func() {
		second.Go(func() {
			build, err = daemon.Build(from+copyToMake, append(commit(t, anHourAgo, "two"), s.importFlags()...)...)
		})
	})
	must(daemon.Build(from+"RUN --mount=type=cache,target=/t "+startSecond+" && sleep 3\n", s.importFlags()...))(t)
	second.Wait()
	require.NoError(t, err)
	require.Equal(t, []string{"two"}, linesAfter("saw", build), build.Progress)
}

// requireEachCommitAsOnFreshStock checks out two commits, and then builds each on a new daemon.
func (s *scene) requireEachCommitAsOnFreshStock(dockerfile string, files func(word string) map[string]string) {
	dockerfile += "FROM scratch\nCOPY --from=build /out /\n"
	one, two := checkout(s.T, anHourAgo, files("one")), checkout(s.T, anHourAgo, files("two"))
	first, _ := filesOf(s.T, s.ours(), dockerfile, append(one, s.cacheFlags(withMounts)...)...)
	got, build := filesOf(s.T, s.ours(), dockerfile, append(two, s.cacheFlags(withMounts)...)...)
	want, _ := filesOf(s.T, s.stock(), dockerfile, two...)
	require.NotEqual(s, first, want)
	require.Equal(s, want, got, build.Progress)
	require.Contains(s, build.Progress, "mounted lazily")
}

func TestCargoBuildsTheCommitThatItIsGiven(t *testing.T) {
	s := newScene(t)
	s.requireEachCommitAsOnFreshStock(s.pushToolchain(cargoFiles(t).layer(t), "PATH=/usr/bin:/bin", "HOME=/root")+`WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/src/target cargo build --offline --release && mkdir /out && target/release/app > /out/word
`, func(word string) map[string]string {
		return map[string]string{
			"Cargo.toml":  "[package]\nname = \"app\"\nversion = \"1.0.0\"\n",
			"src/main.rs": `fn main() { println!("` + word + `") }`,
		}
	})
}

// With restat, ninja goes by the times in its log.
func TestNinjaBuildsTheCommitThatItIsGiven(t *testing.T) {
	s := newScene(t)
	files := hostFiles{}
	files.addProgram(t, "/usr/bin/ninja", "/usr/bin/ninja")
	s.requireEachCommitAsOnFreshStock(s.pushToolchain(files.layer(t), "PATH=/usr/bin:/bin")+`WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/t ninja && mkdir /out && cp /t/app /out
`, func(word string) map[string]string {
		return map[string]string{"main.c": word, "build.ninja": "builddir = /t\nrule copy\n command = cp $in $out\n restat = 1\nbuild /t/app: copy main.c\n"}
	})
}
