package integration

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/bcrypt"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestEveryFlagOfStockIsTakenOrIgnoredByName(t *testing.T) {
	t.Parallel()
	flagsOf := func(help string) (names []string) {
		for _, match := range regexp.MustCompile(`(?m)^\s+(--[a-z-]+)`).FindAllStringSubmatch(help, -1) {
			names = append(names, match[1])
		}
		return names
	}
	stock := flagsOf(must(harness.Output(exec.Command(must(host.Path(harness.Buildkitd))(t), "--help")))(t))
	require.Greater(t, len(stock), 40)
	help, _, _ := lazylayerd(t, "buildkitd", "--help")
	var ignored []string
	for _, flag := range stock {
		if strings.HasPrefix(flag, "--containerd-") && flag != "--containerd-worker" {
			ignored = append(ignored, flag+"=1")
		} else {
			require.Contains(t, flagsOf(help), flag)
		}
	}
	require.NotEmpty(t, ignored)
	daemon := start(t, harness.DaemonOptions{Flags: ignored})
	for _, flag := range ignored {
		require.NoError(t, daemon.AwaitLog(strings.TrimSuffix(flag, "=1")+" is ignored: lazylayerd has only the OCI worker", 1, time.Minute))
	}

	// The stock daemon compared above, the linked BuildKit and the image's base must be the same release.
	pinned := func(file, pattern string) string {
		return string(regexp.MustCompile(pattern).FindSubmatch(must(os.ReadFile(file))(t))[1])
	}
	release := pinned("../hack/peers/buildkit/go.mod", `github.com/moby/buildkit (v\S+)`)
	require.Contains(t, printed(t, "buildkitd", "--version"), "github.com/moby/buildkit "+release+" ")
	require.Equal(t, release, pinned("../Dockerfile", `BASE=moby/buildkit:(\S+)-rootless`))
}

func TestConfigurationReachesTheWorker(t *testing.T) {
	s := newScene(t)
	debugAddress := must(harness.FreeAddress())(t)
	options := harness.DaemonOptions{
		Dir:   tempDir(t),
		Flags: []string{"--oci-worker-labels", "flag=a,b", "--containerd-worker=false", "--debugaddr", debugAddress, "--oci-worker-platform=linux/riscv64"},
		// Write the file as a Windows editor does, with a byte order mark and CRLF line ends.
		Config: "\ufeff" + strings.ReplaceAll(`insecure-entitlements = ["network.host"]
[dns]
nameservers = ["127.0.0.53"]
searchDomains = ["search.test"]
[worker.oci]
labels = {file = "yes"}
platforms = ["linux/s390x"]
[[worker.oci.gcpolicy]]
keepDuration = "7h"
reservedSpace = "3GB"
`, "\n", "\r\n"),
	}
	daemon := start(t, options)
	workers := must(harness.Output(daemon.Buildctl("debug", "workers", "--verbose")))(t)
	for _, want := range []string{`flag:\s+a,b`, `file:\s+yes`, `linux/riscv64`, `7h0m0s`, `v0\.35\.1`} {
		require.Regexp(t, want, workers)
	}
	require.NotContains(t, workers, "s390x", "a flag wins over the file")

	from := "FROM " + s.ref("base") + "\n"
	native := []string{"--opt", "platform=linux/" + runtime.GOARCH}
	build := must(daemon.Build(from+"RUN --network=host cat /etc/resolv.conf", append(native, "--allow", "network.host")...))(t)
	require.True(t, build.Printed("search search.test"), build.Progress)
	_, err := daemon.Build(from+"RUN true", append(native, "--allow", "security.insecure")...)
	require.ErrorContains(t, err, "security.insecure")

	require.Equal(t, 1, strings.Count(must(harness.Output(daemon.Buildctl("debug", "histories", "--format", "{{if .Record.Error}}{{else}}succeeded{{end}}")))(t), "succeeded"))
	require.Contains(t, get(t, "http://"+debugAddress+"/metrics"), "buildkit_build")

	second := host.Command("rootlesskit", must(host.Path(harness.Lazylayerd))(t), "buildkitd", "--root", daemon.StateDir)
	second.Env = append(second.Env, "XDG_RUNTIME_DIR="+options.Dir)
	_, err = harness.Output(second)
	_, pid := fuseServer(t, daemon)
	require.ErrorContains(t, err, fmt.Sprintf(`in use by "lazylayerd, process %d"`, pid))
}

func get(t *testing.T, url string) string {
	t.Helper()
	response, err := http.Get(url)
	require.NoError(t, err)
	defer response.Body.Close()
	require.Equal(t, http.StatusOK, response.StatusCode, url)
	return string(must(io.ReadAll(response.Body))(t))
}

func TestGarbageIsCollected(t *testing.T) {
	s := newScene(t)
	s.lazyBase()
	// Collect by age, because a lazy layer has no size yet.
	daemon := start(t, harness.DaemonOptions{Config: "[[worker.oci.gcpolicy]]\nall = true\nkeepDuration = \"1ms\""})
	s.build(daemon, "")
	require.Eventually(t, func() bool {
		usage, err := harness.Output(daemon.Buildctl("du", "--verbose"))
		return err == nil && !strings.Contains(usage, "ID:")
	}, 2*time.Minute, 200*time.Millisecond)
	requireNothingLeft(t, daemon)
}

// selfSigned writes a self-signed CA certificate and its key, for servers and clients on loopback.
func selfSigned(t *testing.T) (certificate, key string) {
	private := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t)
	template := &x509.Certificate{
		NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		IsCA: true, BasicConstraintsValid: true, Subject: pkix.Name{CommonName: "test"},
	}
	dir := tempDir(t)
	write := func(kind string, der []byte) string {
		path := filepath.Join(dir, strings.Fields(kind)[0])
		require.NoError(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o644))
		return path
	}
	return write("CERTIFICATE", must(x509.CreateCertificate(rand.Reader, template, template, private.Public(), private))(t)),
		write("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(private))(t))
}

func TestMutualTLS(t *testing.T) {
	t.Parallel()
	certificate, key := selfSigned(t)
	address := "tcp://" + must(harness.FreeAddress())(t)
	start(t, harness.DaemonOptions{Flags: []string{"--addr", address, "--tlscert", certificate, "--tlskey", key, "--tlscacert", certificate}})
	connect := func(flags ...string) error {
		flags = append(flags, "--addr", address, "--tlscacert", certificate, "debug", "workers")
		_, err := harness.Output(exec.Command(must(host.Path(harness.Buildctl))(t), flags...))
		return err
	}
	require.NoError(t, connect("--tlscert", certificate, "--tlskey", key))
	require.Error(t, connect())
	require.True(t, reported[status](t, "status", "--addr", address, "--tlscacert", certificate, "--tlscert", certificate, "--tlskey", key).Lazy)
	stranger, strangersKey := selfSigned(t)
	require.Error(t, connect("--tlscert", stranger, "--tlskey", strangersKey))
}

const password = "s3cr3t-of-the-client"

// startPrivateRegistry starts a registry that accepts only the user ci.
func startPrivateRegistry(t *testing.T, env ...string) (address string) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(dir+"/users", append([]byte("ci:"), must(bcrypt.GenerateFromPassword([]byte(password), bcrypt.MinCost))(t)...), 0o600))
	return startRegistry(t, dir, append(env, "REGISTRY_AUTH=htpasswd", "REGISTRY_AUTH_HTPASSWD_REALM=test", "REGISTRY_AUTH_HTPASSWD_PATH="+dir+"/users")...).Address
}

func TestPrivateRegistryWithTheClientsCredentials(t *testing.T) {
	s := newScene(t)
	dir := t.TempDir()
	certificate, key := selfSigned(t)
	private := startPrivateRegistry(t, "REGISTRY_HTTP_TLS_CERTIFICATE="+certificate, "REGISTRY_HTTP_TLS_KEY="+key)
	login := base64.StdEncoding.EncodeToString([]byte("ci:" + password))
	require.NoError(t, os.WriteFile(dir+"/config.json", fmt.Appendf(nil, `{"auths":{%q:{"auth":%q}}}`, private, login), 0o600))

	trusting := fmt.Sprintf("[registry.%q]\nhttp = false\nca = [%q]", private, certificate)
	build := func(config, attributes, rest string) harness.Build {
		daemon := start(t, harness.DaemonOptions{Config: config, Flags: []string{"--debug"}})
		daemon.Env = append(daemon.Env, "DOCKER_CONFIG="+dir)
		build := s.build(daemon, rest, harness.CacheFlags(private+"/cache"+attributes, chunked)...)
		require.NotContains(t, daemon.Log(), password)
		require.NotContains(t, daemon.Log(), login)
		return build
	}
	stamp := stampOf(t, build(trusting, "", ""))
	requireLazyHit(t, build(trusting, "", printStamp), stamp)
	requireLazyHit(t, build("", ",registry.insecure=true", "RUN true\n"+printStamp), stamp)
}

func TestGatewayFrontendRunsFromALazyImage(t *testing.T) {
	s := newScene(t)
	program := must(os.ReadFile(must(host.Path(harness.DockerfileFrontend))(t)))(t)
	require.NoError(t, s.registry.PushImage("frontend", ocispec.ImageConfig{Entrypoint: []string{"/frontend"}}, harness.Tar(harness.File("frontend", 0o755, program))))
	for _, name := range []string{"frontend", "base"} {
		_, stderr, status := lazylayerd(t, "convert", s.ref(name), s.ref(name+":lazy"))
		require.Zero(t, status, stderr)
	}
	build := must(s.ours().Build("# syntax=" + s.ref("frontend:lazy") + "\nFROM " + s.ref("base:lazy") + "\nRUN cat /etc/group"))(t)
	require.Contains(t, build.Progress, "docker-image://"+s.ref("frontend:lazy"))
	requireLazyHit(t, build, "root:x:0:")
}

func TestOtherSnapshotterIsNotLazyAndSaysSo(t *testing.T) {
	s := newScene(t)
	stamp := s.fill(s.ours(), chunked)
	daemon := start(t, harness.DaemonOptions{Flags: []string{"--oci-worker-snapshotter=native"}})
	build := s.build(daemon, printStamp, s.importFlags()...)
	require.True(t, build.Printed(stamp))
	const why = "lazy layers are off: the native snapshotter is configured"
	require.Contains(t, build.Progress, why)
	require.Contains(t, printed(t, "status", "--addr", daemon.Address), why)
}
