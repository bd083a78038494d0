package main

import (
	"cmp"
	"errors"
	"fmt"
	"log"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"

	"github.com/opencontainers/go-digest"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// daemon is what the tests find on their PATH as buildkitd.
type daemon string

const (
	stockBuildkitd daemon = "stock"
	lazylayerd     daemon = "lazylayerd"
)

// suites are BuildKit's test packages. The rest of this program names a suite by the last element of its path.
var suites = []string{"github.com/moby/buildkit/client", "github.com/moby/buildkit/frontend/dockerfile"}

const (
	// An integration test is named ENTRY/FUNCTION/worker=NAME, and then its variants and subtests.
	entryPattern  = `^Test.*Integration$`
	workerPattern = `^worker=oci(#\d+)?$`
	// needsCNI are variants whose daemon cannot start without the CNI plugins.
	needsCNI = `///netmode=(bridge|dns)`
)

// runner runs the compiled tests.
type runner struct {
	scratch, logDir string
	test2json       string
	// fingerprint is a digest of everything that determines stock's results, except the machine.
	fingerprint digest.Digest
}

func newRunner(host *harness.Host, scratch, logDir string) (*runner, error) {
	r := &runner{scratch: scratch, logDir: logDir}
	for _, stale := range []string{r.summaryFile(), filepath.Join(logDir, "reruns")} {
		if err := os.RemoveAll(stale); err != nil {
			return nil, err
		}
	}
	log.Print("building the daemons and BuildKit's tests")
	goCommand := func(arguments ...string) (string, error) {
		output, err := harness.Output(harness.Buildkitd.Go(host.Checkout, arguments...))
		return strings.TrimSpace(output), err
	}
	r.test2json = filepath.Join(scratch, "test2json")
	_, toolErr := goCommand("build", "-o", r.test2json, "cmd/test2json")
	_, testsErr := goCommand(append([]string{"test", "-c", "-o", scratch + "/"}, suites...)...)
	version, versionErr := goCommand("list", "-m", "github.com/moby/buildkit")
	images, imagesErr := storeStandIns(r.mirrorDir())
	if err := errors.Join(toolErr, testsErr, versionErr, imagesErr); err != nil {
		return nil, err
	}
	r.fingerprint = digest.FromString(fmt.Sprintln(version, images, suites, entryPattern, workerPattern, needsCNI))
	return r, errors.Join(r.linkPrograms(host, stockBuildkitd, harness.Buildkitd), r.linkPrograms(host, lazylayerd, harness.Lazylayerd))
}

func (r *runner) mirrorDir() string          { return filepath.Join(r.scratch, "mirror") }
func (r *runner) programDir(d daemon) string { return filepath.Join(r.scratch, string(d)) }
func (r *runner) summaryFile() string        { return filepath.Join(r.logDir, "summaries.jsonl") }

// linkPrograms gives the programs the names that the tests look for.
func (r *runner) linkPrograms(host *harness.Host, d daemon, program harness.Program) error {
	buildkitd, buildkitdErr := host.Path(program)
	buildctl, buildctlErr := host.Path(harness.Buildctl)
	registry, registryErr := exec.LookPath("docker-registry")
	dir := r.programDir(d)
	if err := errors.Join(buildkitdErr, buildctlErr, registryErr, os.Mkdir(dir, 0o755)); err != nil {
		return err
	}
	// Use hard links, so that rebuilding in the checkout does not replace a daemon in the middle of a run.
	return errors.Join(os.Link(buildkitd, dir+"/buildkitd"), os.Link(buildctl, dir+"/buildctl"), os.Symlink(registry, dir+"/registry"))
}

// runAll runs the test functions that match filter, in every suite.
func (r *runner) runAll(d daemon, filter string) (results, error) {
	all := results{}
	for _, suite := range suites {
		suite = path.Base(suite)
		log.Printf("running the %s tests on %s", suite, d)
		pattern := fmt.Sprintf("%s/(%s)/%s", entryPattern, cmp.Or(filter, "."), workerPattern)
		some, err := r.runSuite(d, suite, pattern, filepath.Join(r.logDir, string(d), suite+".log"))
		if err != nil {
			return nil, err
		}
		maps.Copy(all, some)
	}
	return all, nil
}

// rerun runs the test functions that contain the given tests again.
func (r *runner) rerun(d daemon, tests []testName, attempt int) (results, error) {
	log.Printf("running %d tests again on %s, attempt %d", len(tests), d, attempt)
	functions := map[string][]string{}
	for _, test := range tests {
		functions[test.suite()] = append(functions[test.suite()], regexp.QuoteMeta(test.function()))
	}
	all := results{}
	for suite, names := range functions {
		pattern := fmt.Sprintf("%s/^(%s)$/%s", entryPattern, strings.Join(names, "|"), workerPattern)
		some, err := r.runSuite(d, suite, pattern, filepath.Join(r.logDir, "reruns", fmt.Sprintf("%s-%s-%d.log", suite, d, attempt)))
		if err != nil {
			return nil, err
		}
		maps.Copy(all, some)
	}
	return all, nil
}

func (r *runner) runSuite(d daemon, suite, pattern, logPath string) (_ results, err error) {
	tmp, err := os.MkdirTemp(r.scratch, "")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(tmp)) }()
	if err := os.MkdirAll(filepath.Dir(logPath), 0o755); err != nil {
		return nil, err
	}
	logFile, err := os.Create(logPath)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, logFile.Close()) }()

	// New namespaces make sure that nothing the tests leave running or mounted outlives the run. TMPDIR must be
	// short, because the tests create sockets in it.
	const setUp = `busybox ip link set lo up; mount -t tmpfs none /run; mkdir "$TMPDIR"; mount --bind . "$TMPDIR"; "$@"`
	command := exec.Command("unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child", "sh", "-ec", setUp, "sh",
		r.test2json, filepath.Join(r.scratch, suite+".test"), "-test.v=test2json", "-test.timeout=1h", "-test.run="+pattern, "-test.skip="+needsCNI)
	command.Dir, command.Stderr = tmp, os.Stderr
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	command.Env = []string{
		"PATH=" + r.programDir(d) + ":" + os.Getenv("PATH") + ":/usr/sbin:/sbin", "HOME=" + tmp, "TMPDIR=/run/t",
		"BUILDKIT_REGISTRY_MIRROR_DIR=" + r.mirrorDir(), "FRONTEND_BUILTIN_ONLY=1", "LAZYLAYER_SUMMARY_FILE=" + r.summaryFile(),
	}
	events, err := command.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := command.Start(); err != nil {
		return nil, err
	}
	outcomes, err := readEvents(suite, events, logFile)
	// Ignore the exit status if any tests ran, because some always fail, even on stock.
	if waitErr := command.Wait(); waitErr != nil && len(outcomes) == 0 {
		err = errors.Join(err, fmt.Errorf("the %s tests did not run on %s: %w; see %s", suite, d, waitErr, logPath))
	}
	return outcomes, err
}
