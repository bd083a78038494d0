package integration

// These tests run the action's scripts with the real docker client and buildx, and act as GitHub's runner.

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

const ownRepository = "ghcr.io/lazylayer/lazylayer"

type actionMetadata struct {
	Inputs  map[string]struct{ Default string }
	Outputs map[string]struct{}
	Runs    struct{ Main, Post string }
}

// actionRunner has the environment of every step.
type actionRunner struct {
	*testing.T
	env []string
}

func newActionRunner(t *testing.T, engine string) actionRunner {
	home := tempDir(t)
	require.NoError(t, os.MkdirAll(home+"/.docker/cli-plugins", 0o755))
	require.NoError(t, os.Symlink(must(host.Path(harness.Buildx))(t), home+"/.docker/cli-plugins/docker-buildx"))
	require.NoError(t, os.Symlink(tool(t, "docker"), home+"/docker"))
	return actionRunner{t, []string{
		"HOME=" + home, "RUNNER_TEMP=" + home, "PATH=" + home, "DOCKER_HOST=" + engine,
	}}
}

// docker returns all that the client prints.
func (r actionRunner) docker(arguments ...string) string {
	r.Helper()
	command := exec.Command(tool(r.T, "docker"), arguments...)
	command.Env = r.env
	stdout, stderr, status := finish(r.T, command)
	require.Zero(r, status, stdout+stderr)
	return stdout + stderr
}

// actionStep is the output of one of the action's scripts.
type actionStep struct {
	log, summary   string
	status         int
	outputs, state map[string]string
}

var fileCommand = regexp.MustCompile(`(?ms)^(\w+)<<[\w-]{36}\n(.*?)\n[\w-]{36}$`)

func (r actionRunner) script(path string, inputs, state map[string]string) (step actionStep) {
	command := exec.Command(tool(r.T, "node"), filepath.Join(host.Checkout, path))
	command.Env = slices.Clone(r.env)
	declared := recipe[actionMetadata](r.T, "../action.yml").Inputs
	for name, input := range declared {
		command.Env = append(command.Env, "INPUT_"+strings.ToUpper(name)+"="+cmp.Or(inputs[name], input.Default))
	}
	for name, value := range inputs { // GitHub's runner also passes the inputs that an action does not declare
		if _, isDeclared := declared[name]; !isDeclared {
			command.Env = append(command.Env, "INPUT_"+strings.ToUpper(name)+"="+value)
		}
	}
	for name, value := range state {
		command.Env = append(command.Env, "STATE_"+name+"="+value)
	}
	dir := r.TempDir()
	for _, name := range []string{"GITHUB_OUTPUT", "GITHUB_STATE", "GITHUB_STEP_SUMMARY"} {
		require.NoError(r, os.WriteFile(dir+"/"+name, nil, 0o644))
		command.Env = append(command.Env, name+"="+dir+"/"+name)
	}
	stdout, stderr, status := finish(r.T, command)
	read := func(name string) string { return string(must(os.ReadFile(dir + "/" + name))(r.T)) }
	values := func(name string) map[string]string {
		all := map[string]string{}
		for _, match := range fileCommand.FindAllStringSubmatch(read(name), -1) {
			all[match[1]] = match[2]
		}
		return all
	}
	return actionStep{stdout + stderr, read("GITHUB_STEP_SUMMARY"), status, values("GITHUB_OUTPUT"), values("GITHUB_STATE")}
}

// begin runs the action's step, and returns what runs at the end of the job.
func (r actionRunner) begin(inputs map[string]string) (main actionStep, end func() actionStep) {
	runs := recipe[actionMetadata](r.T, "../action.yml").Runs
	main = r.script(runs.Main, inputs, nil)
	return main, func() actionStep {
		post := r.script(runs.Post, inputs, main.state)
		require.Zero(r, post.status, post.log)
		return post
	}
}

// buildAndPush is the command of docker/build-push-action, in a step with cache-from and cache-to.
func (r actionRunner) buildAndPush(dockerfile, tag string) harness.Build {
	context := r.TempDir()
	require.NoError(r, os.WriteFile(context+"/Dockerfile", []byte(dockerfile), 0o644))
	return harness.Build{Progress: r.docker("buildx", "build", "--cache-from", "type=gha", "--cache-to", "type=gha,mode=max", "--iidfile", context+"/id",
		"--attest", "type=provenance,mode=max", "--tag", tag, "--metadata-file", context+"/metadata", "--push", context)}
}

// testTheAction needs a release in the scene's registry.
func testTheAction(s *scene) {
	registry, certificate := s.secureFrontOf(s.registry.Address, noFault)
	g, r := s.startGitHub(), newActionRunner(s.T, s.startEngine(certificate))
	r.env = append(r.env, "ACTIONS_CACHE_SERVICE_V2=True", "ACTIONS_RESULTS_URL=http://"+g.service+"/",
		"ACTIONS_RUNTIME_TOKEN="+harness.GitHubToken(time.Now().Add(time.Hour), harness.GitHubMain))
	image := registry + "/lazylayer/lazylayer:v1-rootful"
	job := func(inputs map[string]string, steps func(main actionStep)) (summary string) {
		inputs["driver-opts"] = "image=" + image + ",network=host\r\nenv." + strings.Join(onlyLoopback, "\r\nenv.")
		main, end := r.begin(inputs)
		require.Zero(s, main.status, main.log)
		steps(main)
		post := end()
		require.NotContains(s, post.log, "::")
		require.Empty(s, r.docker("ps", "--all", "--quiet"))
		return post.summary
	}
	const mounts = `RUN --mount=type=cache,id='<b>[x](y)@z',target=/c --mount=type=cache,id=login,target=/login `
	var stamp string

	job(map[string]string{"cache-mounts": "true", "cache-mounts-exclude": "a,b\nlogin", "buildkitd-config-inline": "[worker.oci.labels]\nfrom = 'inline'"}, func(main actionStep) {
		require.NotContains(s, main.log, "::")
		require.ElementsMatch(s, slices.Collect(maps.Keys(recipe[actionMetadata](s.T, "../action.yml").Outputs)), slices.Collect(maps.Keys(main.outputs)))
		require.Contains(s, strings.Split(main.outputs["platforms"], ","), "linux/"+runtime.GOARCH)
		require.Equal(s, main.outputs["name"]+"0", decode[[]struct{ Name string }](s.T, []byte(main.outputs["nodes"]))[0].Name)
		require.Regexp(s, `from: +inline`, r.docker("buildx", "inspect"))
		stamp = stampOf(s.T, r.buildAndPush(s.dockerfile(mounts+"echo kept | tee /c/file /login/file"), s.ref("app")))
	})
	require.Empty(s, r.docker("volume", "ls", "--quiet"))

	// The second job runs on a fresh builder, and the third reuses that builder's state.
	kept := map[string]string{"name": "kept", "keep-state": "true", "cache-mounts": "true", "platforms": "linux/" + runtime.GOARCH + ", linux/s390x"}
	summary := job(kept, func(main actionStep) {
		require.Equal(s, "linux/"+runtime.GOARCH+",linux/s390x", main.outputs["platforms"])
		second := r.buildAndPush(s.dockerfile(printStamp+mounts+"echo mounts $(cat /c/file) $(ls /login)\n"+laterStamp), s.ref("app"))
		requireLazyHit(s.T, second, stamp)
		require.True(s, second.Printed("mounts kept"), second.Progress)
		require.Contains(s, second.Progress, "4 layers mounted lazily")
	})
	require.Regexp(s, `<td>succeeded in [\d.]+ s</td><td>4 lazy</td><td>[\d.]+ [kM]B of [\d.]+ MB</td>`, summary)
	require.Regexp(s, `RUN echo .*</code> was not cached: <code>its command has changed`, summary)
	require.Contains(s, summary, "cache mount <code>&#60;b&#62;&#91;x&#93;&#40;y&#41;&#64;z</code>: lazy")
	pushed := must(s.registry.Manifest("app", "latest"))(s.T).Manifests[0].Digest
	for _, layer := range must(s.registry.Manifest("app", pushed.String()))(s.T).Layers {
		require.Equal(s, ocispec.MediaTypeImageLayerGzip, layer.MediaType)
	}

	require.Empty(s, job(kept, func(actionStep) {
		require.Contains(s, r.docker("buildx", "du", "--verbose"), "/later", "the state is kept")
	}))

	// buildx's Kubernetes driver mounts the config, and passes no flag for it.
	config := s.TempDir()
	require.NoError(s, os.WriteFile(config+"/buildkitd.toml", []byte("[worker.oci.labels]\nfrom = 'pod'"), 0o644))
	r.docker("run", "--detach", "--name=pod", "--privileged", "--network=host", "--volume", config+":/etc/buildkit", image)
	require.Regexp(s, `from:\s+pod`, r.docker("exec", "pod", "buildctl", "--wait", "debug", "workers", "--verbose"))
	r.docker("rm", "--force", "--volumes", "pod")
}

// The published images are not reachable from tests, so a fake engine only records which image it is asked to pull.
func TestTheActionTakesTheImageOfItsOwnRelease(t *testing.T) {
	t.Parallel()
	var pulled atomic.Pointer[string]
	engine := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/images/create") {
			pulled.Store(new(r.FormValue("fromImage") + ":" + r.FormValue("tag")))
		}
		if w.Header().Set("Api-Version", "1.44"); r.URL.Path != "/_ping" {
			http.NotFound(w, r)
		}
	}))
	t.Cleanup(engine.Close)
	commit := strings.Repeat("0a", 20)
	for ref, tag := range map[string]string{"v1": "v1", "v1.2.3-rc.1": "v1.2.3-rc.1", commit: commit, "main": "latest"} {
		r := newActionRunner(t, "tcp://"+engine.Listener.Addr().String())
		r.env = append(r.env, "GITHUB_ACTION_REPOSITORY=Lazylayer/lazylayer", "GITHUB_ACTION_REF="+ref)
		namesStock := ref == "v1"
		main, end := r.begin(map[string]string{"driver-opts": map[bool]string{true: "network=host,image=moby/buildkit:master"}[namesStock]})
		require.Equal(t, new(ownRepository+":"+tag+"-rootful"), pulled.Load(), main.log)
		require.Equal(t, namesStock, strings.Contains(main.log, "::warning::lazylayer: driver-opts names BuildKit's own image"))
		require.Equal(t, 1, main.status)
		require.Contains(t, end().log, "removed", "a builder that has not started must go too")
	}
}

func TestTheActionRefusesWhatItCannotDo(t *testing.T) {
	t.Parallel()
	r := newActionRunner(t, "unix://"+tempDir(t)+"/none")
	for want, inputs := range map[string]map[string]string{
		`cache-mounts: "yes\nplease" is neither true nor false`: {"cache-mounts": "yes\nplease"},
		`cleanup: "never" is neither`:                           {"cleanup": "never"},
		`driver: "docker" cannot run our daemon`:                {"driver": "docker"},
		"keep-state needs":                                      {"keep-state": "True"},
		"append is not supported":                               {"append": "- name: second"},
		`"cache-mount-exclude" is neither`:                      {"cache-mount-exclude": "login"},
		"gets no /dev/fuse":                                     {"driver": "kubernetes", "driver-opts": "replicas=2,rootless=true"},
		"missing.toml":                                          {"buildkitd-config": "missing.toml"},
		"/none":                                                 {}, // no engine runs
	} {
		main, end := r.begin(inputs)
		require.Equal(t, 1, main.status, main.log)
		require.Regexp(t, `(?m)^::error::lazylayer: .*`+regexp.QuoteMeta(want)+`.*\n\z`, main.log)
		require.Empty(t, end().summary)
	}
}

func TestTheJobsSummaryKeepsNamesAsTextAndFitsGitHubsLimit(t *testing.T) {
	t.Parallel()
	hostile := must(json.Marshal(strings.Repeat("</code>\n\n![](http://x)\u202e|`", 100)))(t)
	script := `import {render} from './summary.mjs';
		const build = {seconds: 1, succeeded: false, ways: {}, total: {bytes: 999999, waitedSeconds: 0}, layers: [{size: 1234567890}], fallbacks: Array(30).fill(` + string(hostile) + `)};
		console.log(render(Array(1000).fill(build)))`
	summary := runIn(t, "../deploy/action", tool(t, "node"), "--input-type=module", "--eval", script)
	require.Less(t, len(summary), 1<<20)
	require.Contains(t, summary, "<td>failed in 1.0 s</td><td>none</td><td>1 MB of 1.23 GB</td>")
	require.Contains(t, summary, "<br>and 10 more</td>")
	require.Regexp(t, `no room for 9\d\d more builds`, summary)
	table := regexp.MustCompile(`(?s)<table>.*</table>`).FindString(summary)
	require.NotRegexp(t, "[!`|\\[\u202e]|\n\n|://", table)
	require.Equal(t, strings.Count(table, "<code>"), strings.Count(table, "</code>"))
}

func TestWorkflowsAndTheActionPassTheirLinters(t *testing.T) {
	t.Parallel()
	actionlint, shellcheck := tool(t, "actionlint"), tool(t, "shellcheck")
	runIn(t, host.Checkout, actionlint, "-shellcheck", shellcheck, ".github/workflows/release.yml")
	runIn(t, host.Checkout, shellcheck, "hack/internal/release/entrypoint.sh")
	tsc := must(host.NodeTool("tsc"))(t)
	runIn(t, host.Checkout, tool(t, "node"), tsc, "--project", "deploy/action", "--typeRoots", filepath.Join(tsc, "../../@types"))

	// actionlint reads an action's metadata only if a workflow uses it by its path.
	workflow := string(must(os.ReadFile("../deploy/github-actions.yml"))(t))
	lint := func(workflow string) (string, int) {
		command := exec.Command(actionlint, "-stdin-filename", ".github/workflows/release.yml", "-")
		command.Dir, command.Stdin = host.Checkout, strings.NewReader(strings.Replace(workflow, "lazylayer/lazylayer@v1", "./", 1))
		stdout, stderr, status := finish(t, command)
		return stdout + stderr, status
	}
	findings, status := lint(workflow)
	require.Zero(t, status, findings)
	findings, _ = lint(strings.Replace(workflow, "cache-mounts", "cache-mount", 1))
	require.Contains(t, findings, `input "cache-mount" is not defined`)

	steps := regexp.MustCompile(`(?m)^ +- uses: lazylayer/.*\n.*$`).FindString(workflow)
	require.Contains(t, strings.ReplaceAll(string(must(os.ReadFile("../README.md"))(t)), "\n+", "\n"), steps+"\n")
}
