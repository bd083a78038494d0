package integration

import (
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const releaseVersion = "v1.2.3"

func runIn(t *testing.T, dir, program string, arguments ...string) string {
	t.Helper()
	command := exec.Command(program, arguments...)
	command.Dir = dir
	return must(harness.Output(command))(t)
}

func TestModuleCanBeInstalledFromOutside(t *testing.T) {
	module := decode[map[string]any](t, []byte(runIn(t, host.Checkout, "go", "mod", "edit", "-json")))
	require.NotEmpty(t, module["Require"])
	require.Empty(t, module["Replace"], "`go install` refuses such a module")
	require.Empty(t, module["Exclude"])
}

// makeRelease builds a release and returns its directory.
func (s *scene) makeRelease(push bool, flags ...string) string {
	dist, bin := tempDir(s.T), s.TempDir()
	// Without skopeo nothing is pushed, so that the subtests which need no pushed image can still run.
	if skopeo, err := host.Tool("skopeo"); push && err == nil {
		// The registry speaks plain HTTP.
		require.NoError(s, os.WriteFile(bin+"/skopeo", fmt.Appendf(nil, "#!/bin/sh\nexec %s \"$@\" --dest-tls-verify=false\n", skopeo), 0o755))
		flags = append(flags, "--push", s.registry.Address+"/Lazylayer/lazylayer")
	}
	command := exec.Command("go", append([]string{"run", "./hack/internal/release", "--version", releaseVersion, "--arch", runtime.GOARCH, "--out", dist}, flags...)...)
	command.Dir, command.Env = host.Checkout, append(os.Environ(), "PATH="+bin+":"+os.Getenv("PATH"))
	must(harness.Output(command))(s.T)
	return dist
}

func TestRelease(t *testing.T) {
	s := newScene(t)
	dist := s.makeRelease(true)
	require.Equal(t, 4, strings.Count(runIn(t, dist, "sha256sum", "--check", "SHA256SUMS"), ": OK"))
	image := filepath.Join(dist, "lazylayer-"+releaseVersion+"-image.tar")

	s.run("archive", func(s *scene) {
		prefix := tempDir(s.T)
		runIn(s.T, prefix, "tar", "-xzf", fmt.Sprintf("%s/lazylayer-%s-linux-%s.tar.gz", dist, releaseVersion, runtime.GOARCH))
		bin := filepath.Join(prefix, "bin")
		for _, name := range []string{"lazylayerd", "buildctl"} {
			program := must(elf.Open(filepath.Join(bin, name)))(s.T)
			require.False(s, slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }), "%s is not static", name)
			require.NoError(s, program.Close())
		}
		buildKit := strings.Fields(runIn(s.T, bin, "./buildctl", "--version"))[2]
		require.Equal(s, fmt.Sprintf("lazylayerd version %s (BuildKit %s)\n", releaseVersion, buildKit), runIn(s.T, bin, "./lazylayerd", "--version"))
		require.Contains(s, string(must(os.ReadFile(prefix+"/share/doc/lazylayer/THIRD_PARTY"))(s.T)), "github.com/moby/buildkit@"+buildKit+": LICENSE")

		stamp := stampOf(s.T, s.daemonlessFrom(bin, "", "", s.cacheFlags(chunked)...))
		requireLazyHit(s.T, s.daemonlessFrom(bin, "", printStamp, s.cacheFlags(chunked)...), stamp)
	})
	s.run("made again", func(s *scene) {
		again := s.makeRelease(false, "--debian-packages", filepath.Join(dist, "lazylayer-"+releaseVersion+"-debian-packages.tar"))
		require.Equal(s, string(must(os.ReadFile(dist+"/SHA256SUMS"))(s.T)), string(must(os.ReadFile(again+"/SHA256SUMS"))(s.T)))
	})
	s.run("tags", func(s *scene) {
		tool(s.T, "skopeo")
		commit := strings.TrimSpace(runIn(s.T, host.Checkout, "git", "rev-parse", "HEAD"))
		var want []string
		for _, name := range []string{releaseVersion, "v1", "latest", commit} {
			want = append(want, name+"-rootful", name+"-rootless")
		}
		tags := decode[struct{ Tags []string }](s.T, []byte(get(s.T, "http://"+s.registry.Address+"/v2/lazylayer/lazylayer/tags/list"))).Tags
		require.ElementsMatch(s, want, tags)
		for _, name := range []string{"gitlab-ci.yml", "kubernetes.yaml"} {
			require.Contains(s, string(must(os.ReadFile("../deploy/"+name))(s.T)), ownRepository+":v1-rootless")
		}
	})
	s.run("rootful image under the action", func(s *scene) {
		tool(s.T, "skopeo")
		testTheAction(s)
	})
	s.run("runtime", func(s *scene) {
		pinned := runIn(s.T, host.Checkout+"/hack/runtime", "go", "list", "-m", "-f", "{{.Version}}",
			"github.com/opencontainers/runc", "github.com/rootless-containers/rootlesskit/v3")
		output := must(harness.Output(loadImage(s.T, image).run(s.T, []string{"--entrypoint="}, "sh", "-c", "runc --version; rootlesskit --version")))(s.T)
		for i, program := range []string{"runc", "rootlesskit"} {
			require.Contains(s, output, program+" version "+strings.TrimPrefix(strings.Fields(pinned)[i], "v")+"\n")
		}
		require.Contains(s, output, "libseccomp: ")
	})
	s.run("image in the GitLab recipe", func(s *scene) { testGitLabRecipe(s, loadImage(s.T, image)) })
	s.run("image in the Kubernetes recipe", func(s *scene) { testKubernetesRecipe(s, loadImage(s.T, image)) })
}

// loadedImage is the home directory of a podman that has loaded the release's image.
type loadedImage string

func loadImage(t *testing.T, archive string) loadedImage {
	dir := tempDir(t)
	output, err := podman(t, dir, `"$0" load --signature-policy "$HOME/policy.json" --input "$1"`, archive)
	require.NoError(t, err, output)
	// A rootless podman has only 65,536 IDs, and the subordinate IDs of the image's user must fit among them.
	require.NoError(t, os.WriteFile(dir+"/subids", []byte("user:1001:64000\n"), 0o644))
	return loadedImage(dir)
}

// run returns a command that starts a container with the default capabilities, and only the extra permissions that the
// recipes in deploy ask for.
func (dir loadedImage) run(t *testing.T, flags []string, arguments ...string) *exec.Cmd {
	const script = `exec "$0" run --rm --pull=never --network=host --device /dev/fuse \
		--security-opt seccomp=unconfined -v "$HOME/subids:/etc/subuid" -v "$HOME/subids:/etc/subgid" "$@"`
	return podmanScript(t, string(dir), script, slices.Concat(flags, []string{"localhost/lazylayer:" + releaseVersion}, arguments)...)
}

// recipe decodes the first document of a file in deploy.
func recipe[Document any](t *testing.T, name string) (document Document) {
	require.NoError(t, yaml.Unmarshal(must(os.ReadFile("../deploy/"+name))(t), &document))
	return document
}

func testGitLabRecipe(s *scene, image loadedImage) {
	job := recipe[map[string]struct {
		Variables map[string]string
		Script    []string
	}](s.T, "gitlab-ci.yml")["build"]
	private, context := startPrivateRegistry(s.T), tempDir(s.T)
	flags := []string{"--entrypoint=", "-v", context + ":/src", "-w", "/src"}
	for name, value := range job.Variables {
		flags = append(flags, "-e", name+"="+value)
	}
	for _, variable := range []string{"REGISTRY=" + private, "REGISTRY_IMAGE=" + private + "/app", "REGISTRY_USER=ci", "REGISTRY_PASSWORD=" + password, "COMMIT_SHA=abc"} {
		flags = append(flags, "-e", "CI_"+variable)
	}
	build := func(rest string) harness.Build {
		require.NoError(s, os.WriteFile(context+"/Dockerfile", []byte(s.dockerfile(rest)), 0o644))
		output, err := image.run(s.T, flags, "sh", "-ec", strings.Join(job.Script, "\n")).CombinedOutput()
		require.NoError(s, err, "%s", output)
		return harness.Build{Progress: string(output)}
	}
	stamp := stampOf(s.T, build(""))
	second := build(printStamp)
	requireLazyHit(s.T, second, stamp)
	require.Contains(s, second.Progress, "4 layers mounted lazily")
}

func testKubernetesRecipe(s *scene, image loadedImage) {
	type pod struct {
		Containers []struct {
			Args []string
			Env  []struct{ Name, Value string }
		}
	}
	container := recipe[struct {
		Spec struct{ Template struct{ Spec pod } }
	}](s.T, "kubernetes.yaml").Spec.Template.Spec.Containers[0]
	certificate, key := selfSigned(s.T)
	flags := []string{"-v", certificate + ":/tls/ca.crt", "-v", certificate + ":/tls/tls.crt", "-v", key + ":/tls/tls.key"}
	for _, variable := range container.Env {
		flags = append(flags, "-e", variable.Name+"="+variable.Value)
	}
	port := slices.Index(container.Args, "--addr=tcp://:1234")
	buildInNewPod := func(rest string) harness.Build {
		address := "tcp://" + must(harness.FreeAddress())(s.T)
		container.Args[port] = "--addr=" + address
		daemon := must(harness.StartProcess(image.run(s.T, flags, container.Args...), func(p *harness.Process) bool { return strings.Contains(p.Log(), "running server on") }))(s.T)
		defer func() { require.NoError(s, daemon.Stop()) }()
		arguments := slices.Concat([]string{"--addr", address, "--tlscacert", certificate, "--tlscert", certificate, "--tlskey", key},
			must(harness.BuildArguments(tempDir(s.T), s.dockerfile(rest)))(s.T), harness.CacheFlags(s.ref("fleet"), "compression=zstd"))
		_, progress, status := finish(s.T, exec.Command(must(host.Path(harness.Buildctl))(s.T), arguments...))
		require.Zero(s, status, "%s\n%s", progress, daemon.Log())
		return harness.Build{Progress: progress}
	}
	stamp := stampOf(s.T, buildInNewPod(""))
	second := buildInNewPod(printStamp)
	requireLazyHit(s.T, second, stamp)
	require.Contains(s, second.Progress, "4 layers mounted lazily")
}
