package integration

import (
	"fmt"
	"maps"
	"net/http/cgi"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// project is everything that a commit or a pipeline can change about a build.
type project struct {
	dockerfile string
	files      map[string]projectFile
	arguments  map[string]string
	flags      []string
}

type projectFile struct {
	content string
	mode    os.FileMode
}

const twoStages = `ARG BASE=%s
FROM $BASE AS build
ARG FLAVOUR
RUN echo "$FLAVOUR" > /flavour
ARG TOKEN
ENV LEVEL=low
ENV PATH=/opt:$PATH
RUN echo prepared > /prepared
COPY src /src
ARG VERSION=0
ARG CHANNEL=stable
ENV TAG=v$VERSION
RUN cat /proc/sys/kernel/random/uuid > /out

FROM %[1]s AS final
RUN echo first > /first
COPY --link docs /docs
COPY <<END /note
a note
END
RUN --mount=source=settings,target=/settings cat /settings > /applied
COPY --from=build /out /out
`

func (s *scene) newProject() project {
	p := project{
		dockerfile: fmt.Sprintf(twoStages, s.ref("base")),
		files:      map[string]projectFile{"src/main.c": {"main", 0o644}, "src/run.sh": {"run", 0o644}, "src/old.c": {"old", 0o644}, "src/out": {"", 0o644}, "settings": {"a", 0o644}},
		arguments:  map[string]string{"FLAVOUR": "plain", "TOKEN": "hunter2", "VERSION": "1.2.7", "CHANNEL": "beta"},
	}
	for i := range 400 { // too many for a plain list
		p.files[fmt.Sprintf("docs/%d.txt", i)] = projectFile{"text", 0o644}
	}
	return p
}

func (p project) clone() project {
	return project{p.dockerfile, maps.Clone(p.files), maps.Clone(p.arguments), slices.Clone(p.flags)}
}

func (p *project) replace(t *testing.T, old, replacement string) {
	require.Equal(t, 1, strings.Count(p.dockerfile, old))
	p.dockerfile = strings.Replace(p.dockerfile, old, replacement, 1)
}

func (p project) write(t *testing.T, dir string) {
	for name, file := range p.files {
		path := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(file.content), 0o644))
		require.NoError(t, os.Chmod(path, file.mode))
	}
}

func (p project) contextFlags(t *testing.T) []string {
	dir := tempDir(t)
	p.write(t, dir)
	flags := append([]string{"--local", "context=" + dir}, p.flags...)
	for name, value := range p.arguments {
		flags = append(flags, "--opt", "build-arg:"+name+"="+value)
	}
	return flags
}

// buildOnFreshDaemon builds the project as a new CI runner would.
func (s *scene) buildOnFreshDaemon(p project, flags ...string) harness.Build {
	s.Helper()
	return s.buildAndStop(s.ours(), p.dockerfile, append(p.contextFlags(s.T), flags...)...)
}

var causeLine = regexp.MustCompile(`(?m)^#\d+ lazylayer: \[(.*?)/\d+\] not cached: (.*?)(?: \d+\.\ds)? done$`)

// causesIn returns each explanation in the progress, by its step's stage and number.
func causesIn(build harness.Build) map[string]string {
	causes := map[string]string{}
	for _, match := range causeLine.FindAllStringSubmatch(build.Progress, -1) {
		causes[strings.TrimSpace(match[1])] = match[2]
	}
	return causes
}

const copiesFromBuild = `it copies files from the stage "build", which ran`

func TestEachCauseOfAMissIsNamedWithNoOther(t *testing.T) {
	s := newScene(t)
	original := s.newProject()
	first := s.buildOnFreshDaemon(original, s.cacheFlags(chunked)...)
	notFound := fmt.Sprintf("registry cache %q was not found", s.ref("cache"))
	require.Equal(t, map[string]string{"build 2": notFound, "final 2": notFound, "final 3": notFound}, causesIn(first), first.Progress)
	// A build that runs nothing must export a list that explains as much as the first one.
	require.Empty(t, causesIn(s.buildOnFreshDaemon(original, s.cacheFlags(chunked)...)))

	inBuild := func(step, cause string) map[string]string {
		return map[string]string{"build " + step: cause, "final 6": copiesFromBuild}
	}
	for name, c := range map[string]struct {
		change func(*testing.T, *project)
		want   map[string]string
	}{
		"command": {
			func(t *testing.T, p *project) { p.replace(t, "echo prepared", "echo ready") },
			inBuild("3", `its command has changed; it was "RUN echo" on line 8`),
		},
		"here-document": {
			func(t *testing.T, p *project) { p.replace(t, "a note", "another note") },
			map[string]string{"final 4": `its command has changed; it was "COPY" on line 18`},
		},
		"new step": {
			func(t *testing.T, p *project) { p.replace(t, "COPY src", "RUN true\nCOPY src") },
			inBuild("4", "the build that exported the cache did not have this step"),
		},
		"removed step": {
			func(t *testing.T, p *project) { p.replace(t, "RUN echo prepared > /prepared\n", "") },
			inBuild("3", `the step "RUN echo" on line 8 no longer comes before it`),
		},
		"only argument": {
			func(_ *testing.T, p *project) { p.arguments["FLAVOUR"] = "spicy" },
			inBuild("2", `the build argument "FLAVOUR" has changed`),
		},
		"argument that an earlier hit does not have": {
			func(_ *testing.T, p *project) { p.arguments["TOKEN"] = "swordfish" },
			inBuild("3", `the build argument "TOKEN" has changed`),
		},
		"one of several arguments": {
			func(_ *testing.T, p *project) { p.arguments["CHANNEL"] = "nightly" },
			inBuild("5", `the build argument "CHANNEL" or the build argument "VERSION" has changed; cannot tell which, because the cache stores no values`),
		},
		"variable": {
			func(t *testing.T, p *project) { p.replace(t, "LEVEL=low", "LEVEL=high") },
			inBuild("3", `the line that sets the variable "LEVEL" has changed`),
		},
		"directory of another stage": {
			func(t *testing.T, p *project) { p.replace(t, "--from=build /out /out", "--from=build /src/out /out") },
			map[string]string{"final 6": `its command has changed; it was "COPY" on line 22`},
		},
		"removed line whose variable stays": {
			func(t *testing.T, p *project) { p.replace(t, "ENV PATH=/opt:$PATH\n", "") },
			inBuild("3", `the sequence of ARG and ENV lines before it or the build argument "TOKEN" has changed; cannot tell which, because the cache stores no values`),
		},
		"new variable": {
			func(t *testing.T, p *project) { p.replace(t, "ENV TAG", "ENV EXTRA=1\nENV TAG") },
			inBuild("5", `the variable "EXTRA" has been added`),
		},
		"shell": {
			func(t *testing.T, p *project) { p.replace(t, "ENV TAG", `SHELL ["/bin/sh", "-ec"]`+"\nENV TAG") },
			inBuild("5", "the SHELL before it has changed"),
		},
		"content": {
			func(_ *testing.T, p *project) { p.files["src/main.c"] = projectFile{"edited", 0o644} },
			inBuild("4", `files that it copies have changed: "src/main.c" (content)`),
		},
		"mode": {
			func(_ *testing.T, p *project) { p.files["src/run.sh"] = projectFile{"run", 0o755} },
			inBuild("4", `files that it copies have changed: "src/run.sh" (only its mode, 0644 to 0755)`),
		},
		"several files": {
			func(_ *testing.T, p *project) {
				p.files["src/run.sh"], p.files["src/\x1b[2J"] = projectFile{"ran", 0o755}, projectFile{"", 0o644}
				delete(p.files, "src/old.c")
			},
			inBuild("4", `files that it copies have changed: "src/\x1b[2J" (new), "src/run.sh" (content, and mode 0644 to 0755), 1 removed from "src"`),
		},
		"one of many files": {
			func(_ *testing.T, p *project) { p.files["docs/123.txt"] = projectFile{"edited", 0o644} },
			map[string]string{"final 3": `files that it copies have changed: "docs/123.txt" (content)`},
		},
		"mounted file": {
			func(_ *testing.T, p *project) { p.files["settings"] = projectFile{"b", 0o644} },
			map[string]string{"final 5": `files that it mounts have changed: "settings" (content)`},
		},
		"no-cache": {
			func(_ *testing.T, p *project) { p.flags = []string{"--opt", "no-cache=build"} },
			inBuild("2", "caching is turned off for it, as by --no-cache"),
		},
	} {
		s.run(name, func(s *scene) {
			changed := original.clone()
			c.change(s.T, &changed)
			build := s.buildOnFreshDaemon(changed, s.importFlags()...)
			require.Equal(s, c.want, causesIn(build), build.Progress)
		})
	}
}

func TestAMissIsTracedToTheBaseImageOrToTheCache(t *testing.T) {
	s := newScene(t)
	simple := func(base string) project {
		return project{dockerfile: "FROM " + base + "\nRUN echo one > /one\nRUN head -c 100000 /dev/urandom > /two\nRUN echo three > /three\n"}
	}
	s.run("the base image has moved", func(s *scene) {
		push := func(text string) string {
			require.NoError(s, s.registry.PushImage("moving", ocispec.ImageConfig{}, must(harness.BusyboxLayer())(s.T), harness.Tar(textFile(text))))
			return regexp.MustCompile(`moving:latest@sha256:(\w{12})`).FindStringSubmatch(s.buildOnFreshDaemon(project{dockerfile: "FROM " + s.ref("moving")}).Progress)[1]
		}
		before, p := push("before"), simple(s.ref("moving"))
		s.buildOnFreshDaemon(p, harness.ExportFlags(s.ref("moved"), chunked)...)
		want := fmt.Sprintf("the base image %q has moved: it is now %q, and was %q", s.ref("moving:latest"), push("after"), before)
		require.Equal(s, map[string]string{"2": want}, causesIn(s.buildOnFreshDaemon(p, harness.ImportFlags(s.ref("moved"))...)))
	})
	s.run("mode=min", func(s *scene) {
		p := s.newProject()
		s.buildOnFreshDaemon(p, "--export-cache", "type=registry,ref="+s.ref("min")+","+chunked)
		lacksStage := `the cache was exported with mode=min, and lacks the stage "build"`
		edited := p.clone()
		edited.replace(s.T, "COPY --from=build /out /out", "COPY --from=build /out /result")
		require.Equal(s, map[string]string{"build 2": lacksStage, "final 6": `its command has changed; it was "COPY" on line 22`},
			causesIn(s.buildOnFreshDaemon(edited, harness.ImportFlags(s.ref("min"))...)))
		p.files["src/main.c"] = projectFile{"edited", 0o644}
		require.Equal(s, map[string]string{"build 2": lacksStage, "build 4": "files that it copies have changed; the cache does not record which", "final 6": copiesFromBuild},
			causesIn(s.buildOnFreshDaemon(p, harness.ImportFlags(s.ref("min"))...)))
	})
	s.run("fewer platforms than the cache has", func(s *scene) {
		p := project{dockerfile: "FROM scratch AS files\nWORKDIR /one\nWORKDIR /two\n", flags: []string{"--opt", "platform=linux/amd64,linux/arm64"}}
		s.buildOnFreshDaemon(p, harness.ExportFlags(s.ref("platforms"), chunked)...)
		p.replace(s.T, "/two", "/three")
		p.flags = nil
		want := map[string]string{
			"1": "BuildKit exports no result for a step without inputs, such as a first WORKDIR on scratch",
			"2": `its command has changed; it was "WORKDIR" on line 3`,
		}
		require.Equal(s, want, causesIn(s.buildOnFreshDaemon(p, harness.ImportFlags(s.ref("platforms"))...)))
	})
	s.run("no Dockerfile names the image", func(s *scene) {
		p := simple("named")
		p.flags = []string{"--opt", "context:named=docker-image://" + s.ref("base")}
		s.buildOnFreshDaemon(p, harness.ExportFlags(s.ref("named"), chunked)...)
		require.NoError(s, s.registry.PushImage("other", ocispec.ImageConfig{}, must(harness.BusyboxLayer())(s.T)))
		p.flags[1] = "context:named=docker-image://" + s.ref("other")
		require.Equal(s, map[string]string{"1": "its base image is not in the cache; cannot tell whether the image has moved, or another one was chosen"},
			causesIn(s.buildOnFreshDaemon(p, harness.ImportFlags(s.ref("named"))...)))
	})
	s.run("a blob has gone", func(s *scene) {
		p := simple(s.ref("base"))
		s.buildOnFreshDaemon(p, harness.ExportFlags(s.ref("collected"), chunked)...)
		layers := must(s.registry.Manifest("collected", "latest"))(s.T).Layers
		lost := layers[slices.IndexFunc(layers, func(l ocispec.Descriptor) bool { return l.Size > 100_000 && l.Size < 110_000 })]
		require.NoError(s, os.Remove(s.registry.BlobPath(lost.Digest)))
		require.Equal(s, map[string]string{"3": fmt.Sprintf("the cache lists it, but its blob %.19s has gone", lost.Digest)},
			causesIn(s.buildOnFreshDaemon(p, harness.ImportFlags(s.ref("collected"))...)))
	})
	s.run("several caches, and stock's", func(s *scene) {
		p := simple(s.ref("base"))
		s.buildOnFreshDaemon(p, harness.ExportFlags(s.ref("main"), chunked)...)
		s.buildAndStop(s.stock(), p.dockerfile, slices.Concat(harness.ImportFlags(s.ref("main")), harness.ExportFlags(s.ref("stocks"), "compression=zstd"))...)
		p.replace(s.T, "echo three", "echo four")
		want := fmt.Sprintf(`its command has changed; it was "RUN echo" on line 4 (compared with registry cache %q)`, s.ref("main"))
		require.Equal(s, map[string]string{"4": want}, causesIn(s.buildOnFreshDaemon(p, slices.Concat(harness.ImportFlags(s.ref("branch")), harness.ImportFlags(s.ref("main")))...)))
		want = fmt.Sprintf("cannot tell why: registry cache %q has no step list, which lazylayerd adds to zstd:chunked exports", s.ref("stocks"))
		require.Equal(s, map[string]string{"4": want}, causesIn(s.buildOnFreshDaemon(p, harness.ImportFlags(s.ref("stocks"))...)))
		require.Empty(s, causesIn(s.buildOnFreshDaemon(p)), "a build that imports nothing expects no hit")
	})
}

// gitServer serves one repository over HTTP. commit replaces its files.
func gitServer(t *testing.T) (url string, commit func(project)) {
	dir := t.TempDir()
	git := func(arguments ...string) {
		command := exec.Command("git", append([]string{"-C", dir, "-c", "user.name=test", "-c", "user.email=test@localhost"}, arguments...)...)
		must(harness.Output(command))(t)
	}
	git("init", "--initial-branch=main", "app.git")
	server := httptest.NewServer(&cgi.Handler{Path: must(exec.LookPath("git"))(t), Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + dir, "GIT_HTTP_EXPORT_ALL=1"}})
	t.Cleanup(server.Close)
	return server.URL + "/app.git", func(p project) {
		p.write(t, dir+"/app.git")
		require.NoError(t, os.WriteFile(dir+"/app.git/Dockerfile", []byte(p.dockerfile), 0o644))
		git("-C", "app.git", "add", ".")
		git("-C", "app.git", "commit", "--message=change")
	}
}

// GitHub's build action gives the builder a Git URL, and not a directory.
func TestAChangedFileIsNamedInAGitContext(t *testing.T) {
	s := newScene(t)
	url, commit := gitServer(t)
	p := project{dockerfile: "FROM " + s.ref("base") + "\nCOPY src /src\nRUN true", files: map[string]projectFile{"src/a": {"a", 0o644}, "src/b": {"b", 0o644}}}
	build := func() map[string]string {
		return causesIn(s.buildOnFreshDaemon(project{}, append(s.cacheFlags(chunked), "--opt", "context="+url+"#main")...))
	}
	commit(p)
	build()
	require.Empty(t, build())
	p.files["src/a"], p.files["src/b"], p.files["README"] = projectFile{"edited", 0o644}, projectFile{"b", 0o755}, projectFile{"not copied", 0o644}
	commit(p)
	require.Equal(t, map[string]string{"2": `files that it copies have changed: "src/a" (content), "src/b" (only its mode, 0644 to 0755)`}, build())
}

// Two builds whose arguments all differ must store the same list, apart from BuildKit's own keys and layers.
// Nothing else in it can then help to work out a value.
func TestTheStepListDependsOnNoArgumentsValue(t *testing.T) {
	s := newScene(t)
	listWith := func(value, last string) string {
		p := project{
			dockerfile: "FROM " + s.ref("base") + `
ARG PIN
ARG MORE=default
ENV DERIVED=$PIN
WORKDIR /$PIN
USER $PIN
COPY --chown=$PIN file /$PIN/
COPY <<END /note
$PIN
END
RUN --mount=type=tmpfs,target=/$MORE,size=$PIN --mount=type=secret,id=key,uid=$PIN,env=KEY echo $PIN $KEY
COPY dir$PIN/file /
RUN --mount=source=dir$PIN/file,target=/mounted true` + last,
			files:     map[string]projectFile{"file": {"", 0o644}, "dir" + value + "/file": {"", 0o644}},
			arguments: map[string]string{"PIN": value, "MORE": value, "BUILDKIT_SANDBOX_HOSTNAME": "h" + value, "BUILDKIT_CACHE_MOUNT_NS": value},
		}
		secret := tempDir(t) + "/secret"
		require.NoError(t, os.WriteFile(secret, []byte(value), 0o644))
		s.buildOnFreshDaemon(p, append(harness.ExportFlags(s.ref("cache"), chunked), "--secret", "id=key,src="+secret)...)
		return regexp.MustCompile(`"(key|layers)":"[^"]*"`).ReplaceAllString(s.stepListOf("cache"), "")
	}
	for _, last := range []string{"", "\nENV HOME_$PIN=/\nRUN true"} {
		first := listWith("4711", last)
		require.Contains(t, first, `"RUN echo"`)
		require.Equal(t, first, listWith("52342", last))
	}
}

// The last step may be over before its thousands of files have been compared, and no export keeps the progress open.
func TestAQuickLastStepIsStillExplainedOnce(t *testing.T) {
	s := newScene(t)
	p := project{dockerfile: "FROM " + s.ref("base") + "\nRUN --mount=target=/src true", files: map[string]projectFile{}}
	for i := range 5000 {
		p.files[fmt.Sprintf("%d/%d", i%50, i)] = projectFile{"text", 0o644}
	}
	s.buildOnFreshDaemon(p, s.cacheFlags(chunked)...)
	p.files["7/7"] = projectFile{"other", 0o644}
	build := s.buildOnFreshDaemon(p, s.importFlags()...)
	require.Len(t, causeLine.FindAllString(build.Progress, -1), 1, build.Progress)
	require.Contains(t, causesIn(build)["stage-0 2"], "files that it mounts have changed", build.Progress)
}
