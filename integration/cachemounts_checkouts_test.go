package integration

// A new checkout gives every file a new time. Only what has changed may be built again, and nothing may be stale.

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const gotEarlierTimes, looksNew = "lazylayer: unchanged files get the times", "lazylayer: unchanged files look new, because "

// nextSecond waits until the clock is past all that earlier builds wrote, since a record has whole seconds.
func nextSecond() time.Time {
	const kernelTick = 20 * time.Millisecond
	next := time.Now().Truncate(time.Second).Add(time.Second)
	time.Sleep(time.Until(next) + kernelTick)
	return next
}

// withEdits removes a file whose text is empty.
func withEdits(files, edits map[string]string) map[string]string {
	files = maps.Clone(files)
	maps.Copy(files, edits)
	maps.DeleteFunc(files, func(_, text string) bool { return text == "" })
	return files
}

// pipeline builds each commit from a new checkout, on a new daemon.
type pipeline struct {
	*scene
	options    harness.DaemonOptions
	dockerfile string
	flags      []string
}

func (s *scene) pipeline(dockerfile string) *pipeline {
	cache := strings.NewReplacer("/", "-", "_", "-").Replace(strings.ToLower(s.Name()))
	return &pipeline{scene: s, dockerfile: dockerfile, flags: harness.CacheFlags(s.ref(cache), withMounts)}
}

// requireBuild checks the step's result, and which outputs it made.
func (p *pipeline) requireBuild(files map[string]string, saw, did string, flags ...string) harness.Build {
	p.Helper()
	build := p.requireSaw(saw, p.options, p.dockerfile, checkout(p.T, nextSecond(), files), p.flags, flags)
	require.Equal(p, did, strings.Join(slices.Sorted(slices.Values(linesAfter("did", build))), " "), build.Progress)
	return build
}

// makeProject tracks neither its flags, nor its compiler, nor which sources exist.
var makeProject = map[string]string{"a.c": "a1", "b.c": "b1", "Makefile": `
/t/app: $(patsubst %.c,/t/%.o,$(wildcard *.c)); @cat $^ > $@
/t/%.o: %.c; @echo $$(cat $<)$(FLAGS)$$(cat /compiler 2>/dev/null) > $@ && echo did $*
`}

func TestMakeBuildsOnlyWhatANewCheckoutHasChanged(t *testing.T) {
	s := newScene(t)
	from, rootful := s.withMake(), harness.DaemonOptions{Rootful: os.Geteuid() == 0}
	const bound = "RUN --mount=target=. " + runMake
	for name, c := range map[string]struct {
		options harness.DaemonOptions
		steps   string
	}{
		"a copy":                {steps: copyToMake},
		"a linked copy":         {steps: "COPY --link . /src\nRUN " + runMake},
		"a bind mount":          {steps: bound},
		"a writable bind mount": {steps: "RUN --mount=target=.,rw " + runMake},
		"a part of a stage": {steps: "COPY . /all\n" + strings.Replace(from, " AS build", "", 1) +
			"RUN --mount=from=build,source=/all,target=. " + runMake},
		"two mounts": {steps: "COPY . .\nRUN --mount=type=cache,target=/other date > /other/date\n" +
			"RUN --mount=type=cache,target=/other " + runMake},
		"a copy as root":          {rootful, copyToMake},
		"a bind mount as root":    {rootful, bound},
		"a copy without fuse":     {lazinessOff, copyToMake},
		"a bind mount without it": {lazinessOff, bound},
	} {
		s.run(name, func(s *scene) {
			p := s.pipeline(from + c.steps)
			p.options = c.options
			p.requireBuild(makeProject, "a1 b1", "a b")
			build := p.requireBuild(withEdits(makeProject, map[string]string{"a.c": "a2"}), "a2 b1", "a")
			require.Contains(s, build.Progress, gotEarlierTimes)
			p.requireBuild(withEdits(makeProject, map[string]string{"c.c": "c1"}), "a1 b1 c1", "a c")
		})
	}
	s.run("a copy that is a hit", func(s *scene) {
		p := s.pipeline(from + "COPY Makefile a.c b.c ./\nCOPY c.c .\nRUN " + runMake)
		files := withEdits(makeProject, map[string]string{"c.c": "c1"})
		p.requireBuild(files, "a1 b1 c1", "a b c")
		files["a.c"] = "a2"
		p.requireBuild(files, "a2 b1 c1", "a")
		files["c.c"] = "c2"
		build := p.requireBuild(files, "a2 b1 c2", "c")
		require.Contains(s, build.Progress, gotEarlierTimes)
		require.False(s, build.Extracted(), build.Progress)
	})
	for name, steps := range map[string]string{"a copy from git": copyToMake, "a bind mount from git": bound} {
		s.run(name, func(s *scene) {
			url, commit := gitServer(s.T)
			p, repository := s.pipeline(""), project{dockerfile: from + steps, files: map[string]projectFile{}}
			for name, text := range makeProject {
				repository.files[name] = projectFile{text, 0o644}
			}
			commit(repository)
			p.requireBuild(nil, "a1 b1", "a b", "--opt", "context="+url+"#main")
			repository.files["a.c"] = projectFile{"a2", 0o644}
			commit(repository)
			p.requireBuild(nil, "a2 b1", "a", "--opt", "context="+url+"#main")
		})
	}
	s.run("a file that an earlier step has touched", func(s *scene) {
		p := s.pipeline(from + "COPY . .\nRUN touch b.c\nRUN " + runMake)
		p.requireBuild(makeProject, "a1 b1", "a b")
		build := p.requireBuild(withEdits(makeProject, map[string]string{"a.c": "a2"}), "a2 b1", "a b")
		require.Contains(s, build.Progress, looksNew+`"/src/b.c" comes from`)
	})
	s.run("no overlay", func(s *scene) {
		p := s.pipeline(from + copyToMake)
		p.options.Config = "[worker.oci]\nsnapshotter = 'native'\n"
		p.requireBuild(makeProject, "a1 b1", "a b")
		nextSecond() // here all inputs count as replaced by the step, until the second after it
		build := p.requireBuild(withEdits(makeProject, map[string]string{"a.c": "a2"}), "a2 b1", "a b")
		require.Contains(s, build.Progress, looksNew+"the step's root is not on overlayfs")
	})
}

func TestWhatMakeDoesNotTrackIsBuiltAsFromNothing(t *testing.T) {
	s := newScene(t)
	from := s.withMake()
	files := withEdits(makeProject, map[string]string{"c.c": "-> one", "one": "c1", "two": "c2", "d.c": "d1"})
	for name, c := range map[string]struct {
		before, makeWith string
		edits            map[string]string
		reason           string
	}{
		"the environment": {before: "ENV FLAGS=-O\n", reason: "the last build did not run this command"},
		"the command":     {makeWith: " FLAGS=-O", reason: "the last build did not run this command"},
		"the compiler":    {before: "RUN echo new > /compiler\n", reason: `"/compiler" comes from an image, a RUN`},
		"the makefile":    {edits: map[string]string{"Makefile": "FLAGS=-O" + files["Makefile"]}, reason: `"/src/Makefile"`},
		"a deleted file":  {edits: map[string]string{"d.c": ""}, reason: `a name was removed from "/src"`},
		"a symlink":       {edits: map[string]string{"c.c": "-> two"}, reason: `the symlink "/src/c.c" has changed`},
	} {
		s.run(name, func(s *scene) {
			p := s.pipeline(from + copyToMake)
			const first = "a1 b1 c1 d1"
			p.requireBuild(files, first, "a b c d")
			p.dockerfile = from + c.before + strings.Replace(copyToMake, "make -s", "make -s"+c.makeWith, 1)
			second := withEdits(withEdits(files, c.edits), map[string]string{"README": "the COPY is no hit"})
			fresh := s.buildAndStop(s.stock(), p.dockerfile, checkout(s.T, time.Now(), second)...)
			want := linesAfter("saw", fresh)[0]
			require.NotEqual(s, first, want)
			build := p.requireBuild(second, want, strings.Join(linesAfter("did", fresh), " "))
			require.Contains(s, build.Progress, looksNew+c.reason)

			second["README"] = "edited"
			p.requireBuild(second, want, "")
		})
	}
	s.run("a secret and a proxy", func(s *scene) {
		p := s.pipeline(from + "COPY . .\nRUN --mount=type=secret,id=token,env=TOKEN " + runMake)
		for i, did := range []string{"a b", "a"} {
			secret := filepath.Join(s.TempDir(), "token")
			require.NoError(s, os.WriteFile(secret, fmt.Append(nil, i), 0o600))
			p.requireBuild(withEdits(makeProject, map[string]string{"a.c": fmt.Sprint(i)}), fmt.Sprint(i, " b1"), did,
				"--secret", "id=token,src="+secret, "--opt", fmt.Sprint("build-arg:no_proxy=host", i))
		}
	})
	s.run("a mount that has not seen the last edit", func(s *scene) {
		p := s.pipeline(from + "COPY . .\nRUN --mount=type=cache,target=/a --mount=type=cache,id=t,target=/t date > /a/date && " +
			"make -s && echo saw $(cat /t/app)\n")
		p.requireBuild(makeProject, "a1 b1", "a b")
		edited, both := withEdits(makeProject, map[string]string{"a.c": "a2"}), p.dockerfile
		p.dockerfile = strings.Replace(both, "id=t", "id=other", 1)
		p.requireBuild(edited, "a2 b1", "a b")
		p.dockerfile, edited["README"] = both, "the COPY is no hit"
		p.requireBuild(edited, "a2 b1", "a")
	})
}

func TestNinjaBuildsOnlyWhatANewCheckoutHasChanged(t *testing.T) {
	s := newScene(t)
	tools := hostFiles{}
	tools.addProgram(t, "/usr/bin/ninja", "/usr/bin/ninja")
	p := s.pipeline(s.pushToolchain(tools.layer(t), "PATH=/usr/bin:/bin") +
		"WORKDIR /src\nCOPY . .\nRUN --mount=type=cache,target=/t ninja && echo saw $(cat /t/a /t/b)\n")
	files := map[string]string{"a.c": "a1\n", "b.c": "b1\n", "build.ninja": `builddir = /t
rule copy
 command = cp $in $out && echo did $in
build /t/a: copy a.c
build /t/b: copy b.c
`}
	p.requireBuild(files, "a1 b1", "a.c b.c")
	p.requireBuild(withEdits(files, map[string]string{"a.c": "a2\n"}), "a2 b1", "a.c")
	p.requireBuild(withEdits(files, map[string]string{"b.c": "b2\n"}), "a1 b2", "a.c b.c")
}

func TestCargoBuildsOnlyWhatANewCheckoutHasChanged(t *testing.T) {
	s := newScene(t)
	p := s.pipeline(s.pushToolchain(cargoFiles(t).layer(t), "PATH=/usr/bin:/bin", "HOME=/root") + `WORKDIR /src
COPY . .
ARG STAMP PATCH
RUN --mount=type=cache,target=/src/target if [ "$PATCH" ]; then sed -i s/two1/$PATCH/ two/src/lib.rs; fi && \
    cargo build --offline 2> /tmp/log; awk '/Compiling/ {print "did", $2; next} 1' /tmp/log; echo saw $(target/debug/app)
`)
	manifest := func(name string) string {
		return "[package]\nname = \"" + name + "\"\nversion = \"1.0.0\"\nedition = \"2021\"\n"
	}
	library := func(word string) string { return `pub fn word() -> String { "` + word + `".into() }` }
	files := map[string]string{
		"Cargo.toml":     "[workspace]\nmembers = [\"app\"]\nresolver = \"2\"\n",
		"one/Cargo.toml": manifest("one"), "one/src/lib.rs": library("one1"),
		"two/Cargo.toml": manifest("two"), "two/src/lib.rs": library("two1"),
		"app/Cargo.toml":  manifest("app") + "[dependencies]\none.path = \"../one\"\ntwo.path = \"../two\"\n",
		"app/src/main.rs": `fn main() { println!("{} {} {}", one::word(), two::word(), env!("BUILT")) }`,
		// The script does not tell cargo that it reads a variable.
		"app/build.rs": `fn main() {
			println!("cargo:rerun-if-changed=build.rs");
			println!("cargo:rustc-env=BUILT={}", std::env::var("STAMP").unwrap_or("none".into()));
		}`,
	}
	p.requireBuild(files, "one1 two1 none", "app one two")
	p.requireBuild(withEdits(files, map[string]string{"one/src/lib.rs": library("one2")}), "one2 two1 none", "app one")
	files["README"] = "one"
	p.requireBuild(files, "one1 two1 none", "app one")
	files["README"] = "two"
	p.requireBuild(files, "one1 two1 x", "app", "--opt", "build-arg:STAMP=x")
	files["README"] = "three"
	p.requireBuild(files, "one1 patched none", "app two", "--opt", "build-arg:PATCH=patched")
	files["README"] = "four"
	p.requireBuild(files, "one1 two1 none", "app two")
}

// layersOfImage describes the layers above the base. Only a time that a checkout gave is the same in two builds.
func (s *scene) layersOfImage(name string, latest time.Time) (lines []string) {
	for i, layer := range must(s.registry.Manifest(name, "latest"))(s.T).Layers[2:] {
		for _, e := range must(harness.Untar(must(os.ReadFile(s.registry.BlobPath(layer.Digest)))(s.T)))(s.T) {
			if e.ModTime.After(latest) {
				e.ModTime = time.Time{}
			}
			lines = append(lines, fmt.Sprintf("%d %c %s %q %o %d:%d %v %v %q",
				i, e.Typeflag, e.Name, e.Linkname, e.Mode, e.Uid, e.Gid, e.ModTime, e.PAXRecords, e.Content))
		}
	}
	return lines
}

func TestEarlierTimesLeaveNoTraceInAnImage(t *testing.T) {
	s := newScene(t)
	dockerfile := s.onBase("COPY --chown=12:34 . /src\n", `RUN --mount=type=cache,target=/t --mount=target=/in cd /src && `+
		`date > /t/date && echo dated $(stat -c %Y kept deep/dir /in/kept linked) && `+
		`stat -c '%n %f %u:%g' . * deep/dir deep/dir/* /in /in/* > /found && stat -c %h link* /in/link* >> /found && `+
		`chmod 600 deep/dir/mode && chmod 644 same && echo more >> appended && rm removed`+"\n")
	files := map[string]string{"soft": "-> kept"}
	for _, name := range strings.Fields("kept deep/dir/mode same appended removed linked edited") {
		files[name] = name
	}
	context := func(date time.Time) []string {
		flags := checkout(t, date, files)
		dir := contextDir(flags)
		require.NoError(t, os.Link(dir+"/linked", dir+"/link"))
		require.NoError(t, os.Chmod(dir+"/deep", os.ModeSetgid|0o750))
		require.NoError(t, unix.Setxattr(dir+"/deep/dir/mode", "user.note", []byte("kept"), 0))
		return flags
	}
	push := func(name string) []string {
		return []string{"--output", "type=image,push=true,compression=uncompressed,force-compression=true,name=" + s.ref(name)}
	}
	s.buildAndStop(s.ours(), dockerfile, append(context(anHourAgo), s.cacheFlags(withMounts)...)...)
	files["edited"] = "two"
	date := nextSecond()
	second := context(date)
	nextSecond()
	daemon := s.ours()
	build := s.buildAndStop(daemon, dockerfile, slices.Concat(second, s.cacheFlags(withMounts), push("ours"))...)
	old := anHourAgo.Unix()
	require.Equal(t, []string{fmt.Sprint(old, old, old, date.Unix())}, linesAfter("dated", build), build.Progress)
	require.Empty(t, must(os.ReadDir(daemon.StateDir+"/lazylayer-times"))(t))
	s.buildAndStop(s.stock(), dockerfile, append(second, push("stock")...)...)
	require.Equal(t, s.layersOfImage("stock", date), s.layersOfImage("ours", date))
}

func TestEarlierTimesAreRemovedAfterACrash(t *testing.T) {
	s := newScene(t)
	state := harness.DaemonOptions{Dir: tempDir(t)}
	left := state.Dir + "/state/lazylayer-times"
	var daemon *harness.Daemon
	kill := midStep(t, func() {
		if layers, _ := os.ReadDir(left); len(layers) > 0 {
			_ = daemon.Kill()
		}
	})
	p := s.pipeline(s.withMake() + strings.Replace(copyToMake, "make -s", kill+" && make -s", 1))
	p.requireBuild(makeProject, "a1 b1", "a b")
	daemon = start(t, state)
	edited := withEdits(makeProject, map[string]string{"a.c": "a2"})
	_, err := daemon.Build(p.dockerfile, append(checkout(t, nextSecond(), edited), p.flags...)...)
	require.Error(t, err)
	require.DirExists(t, left)
	start(t, state)
	require.NoDirExists(t, left)
}

func TestAChangedHeaderRebuildsWhatMayIncludeIt(t *testing.T) {
	s := newScene(t)
	from := s.withMake()
	for name, c := range map[string]struct{ listIncludes, did string }{
		"unlisted": {"true", "a b"},
		"listed":   {`if [ $* = a ]; then echo "$@: a.h" > /t/a.d; fi`, "a"},
	} {
		s.run(name, func(s *scene) {
			p, files := s.pipeline(from+copyToMake), map[string]string{"a.c": "a", "a.h": "1", "b.c": "b", "Makefile": `
/t/app: /t/a.o /t/b.o; @cat $^ > $@
/t/%.o: %.c; @echo $$(cat $<)$$(cat $*.h 2>/dev/null) > $@ && echo did $* && ` + c.listIncludes + `
-include /t/a.d
`}
			p.requireBuild(files, "a1 b", "a b")
			p.requireBuild(withEdits(files, map[string]string{"a.h": "2"}), "a2 b", c.did)
		})
	}
}
