package integration

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// setting is a daemon's configuration and flags, and the messages that lazylayerd must print for them.
// $DIR in a flag stands for the daemon's home directory.
type setting struct {
	config string
	flags  []string
	says   []string
}

// startWith starts a daemon. If the daemon refuses to start, it returns the error instead of failing the test.
func startWith(t *testing.T, program harness.Program, s setting) (*harness.Daemon, error) {
	options := harness.DaemonOptions{Program: program, Dir: tempDir(t), Config: s.config, Env: onlyLoopback}
	if program == harness.Buildkitd { // keep stock from finding the host's containerd
		options.Flags = []string{"--containerd-worker-addr=" + options.Dir + "/no-containerd"}
	}
	for _, flag := range s.flags {
		options.Flags = append(options.Flags, strings.ReplaceAll(flag, "$DIR", options.Dir))
	}
	daemon, err := host.StartDaemon(options)
	if err == nil {
		t.Cleanup(func() { require.NoError(t, daemon.Stop()) })
	}
	return daemon, err
}

func requireBothStart(t *testing.T, s setting) (ours *harness.Daemon) {
	t.Helper()
	must(startWith(t, harness.Buildkitd, s))(t)
	ours = must(startWith(t, harness.Lazylayerd, s))(t)
	require.NoError(t, ours.AwaitLog("running server on", 1, time.Minute))
	for _, text := range s.says {
		require.Contains(t, strings.ReplaceAll(ours.Log(), `\"`, `"`), text)
	}
	require.True(t, reported[status](t, "status", "--addr", ours.Address).Lazy)
	return ours
}

func TestWeStartWhereverStockStarts(t *testing.T) {
	t.Parallel()
	certificate, key := selfSigned(t)
	for name, s := range map[string]setting{
		"the containerd worker": {
			config: "[worker.containerd]\nmax-parallelism = 1\ngc = true",
			flags:  []string{"--containerd-worker-gc=false", "--containerd-worker-labels=a=b", "--containerd-worker-labels=c=d"},
			says:   []string{"worker.containerd.max-parallelism is ignored", "worker.containerd.gc is", "--containerd-worker-gc is", "--containerd-worker-labels is"},
		},
		"stargz": {
			config: "[worker.oci]\nsnapshotter = \"stargz\"\n[worker.oci.stargzSnapshotter]\nnoprefetch = true",
			says:   []string{"worker.oci.snapshotter is ignored", "worker.oci.stargzSnapshotter is ignored"},
		},
		"Windows": {
			config: "[grpc]\nsecurityDescriptor = \"D:P\"", flags: []string{"--addr=npipe://$DIR/pipe"},
			says: []string{"grpc.securityDescriptor is ignored", "/pipe is served as a unix socket"},
		},
		"a missing file":          {flags: []string{"--config=$DIR/missing.toml"}, says: []string{"missing.toml is ignored"}},
		"an authority alone":      {flags: []string{"--tlscacert=" + certificate}, says: []string{"no client is checked"}},
		"an unknown entitlement":  {config: `insecure-entitlements = ["all"]`, says: []string{`insecure-entitlements is ignored: "all"`}},
		"an argument":             {flags: []string{"--oci-worker-gc", "false"}, says: []string{`the argument "false" is ignored`}},
		"more than any disk":      {flags: []string{"--oci-worker-gc-keepstorage=1000000000000"}},
		"an empty flag over TLS":  {config: "[grpc.tls]\ncert = \"" + certificate + "\"\nkey = \"" + key + "\"", flags: []string{"--tlscert="}, says: []string{"sock does not use TLS"}},
		"a warning in the format": {config: "later = 1", flags: []string{"--log-format=json"}, says: []string{`"level":"warning","msg":""later"`}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			requireBothStart(t, s)
		})
	}

	t.Run("keys of a later release", func(t *testing.T) {
		t.Parallel()
		ours := requireBothStart(t, setting{
			config: "[worker.oci]\nlater = 2\nlabels = {after = \"it\"}\n[section]\nkey = true",
			says:   []string{`"worker.oci.later", in line 2 of the configuration, is ignored`, `"section", in line 4`},
		})
		require.Regexp(t, `after:\s+it`, must(harness.Output(ours.Buildctl("debug", "workers", "--verbose")))(t))
	})
	t.Run("nothing to warn of", func(t *testing.T) {
		t.Parallel()
		require.NotContains(t, requireBothStart(t, setting{config: "[worker.containerd]\nenabled = false\ngc = true"}).Log(), "is ignored")
	})
}

func TestBothWorkersAskedFor(t *testing.T) {
	t.Parallel()
	dir := tempDir(t)
	startContainerd(t, dir)
	both := setting{
		flags: []string{"--containerd-worker=true", "--containerd-worker-addr=" + dir + "/sock", "--containerd-worker-snapshotter=native"},
		says:  []string{"worker.containerd.enabled is ignored"},
	}
	requireBothStart(t, both)
}

func TestWeRefuseOnlyWhatStockRefusesAndSayWhy(t *testing.T) {
	t.Parallel()
	flag := func(says string, flags ...string) setting { return setting{flags: flags, says: []string{says}} }
	file := func(says, config string) setting { return setting{config: config, says: []string{says}} }
	const usage, failure = "exit status 2", "exit status 1"
	for status, settings := range map[string][]setting{
		usage: {
			flag("no-such-flag", "--no-such-flag"),
			flag(`--oci-worker-gc-keepstorage: "lots"`, "--oci-worker-gc-keepstorage=lots"),
			flag(`--allow-insecure-entitlement: "all"`, "--allow-insecure-entitlement=all"),
			flag(`--oci-worker-labels: "a"`, "--oci-worker-labels=a"),
			flag(`--containerd-worker: "maybe"`, "--containerd-worker=maybe"),
			flag("--group", "--group=no-such-group"),
		},
		failure: {
			flag("has only the OCI worker", "--oci-worker=false"),
			flag(`snapshotter is "zfs"`, "--oci-worker-snapshotter=zfs"),
			flag("the proxy snapshotter's socket", "--oci-worker-proxy-snapshotter-path=$DIR/none"),
			flag("needs a rootless worker", "--rootless=false", "--oci-worker-no-process-sandbox"),
			flag("TLS needs both", "--tlscert=$DIR/cert.pem"),
			flag("is a directory", "--config=$DIR"),
			flag("an address is", "--addr=$DIR/no-scheme"),
			flag("systemd passed no socket", "--addr=fd://"),
			flag("--log-level", "--log-level=loud"),
			flag("--log-format", "--log-format=xml"),
			flag("--oci-worker-platform", "--oci-worker-platform=a/b/c/d"),
			file("maxRegistryConcurrency", "[system]\nmaxRegistryConcurrency = 0"),
			file("line 1", "debug = yes"),
			file("line 2", "[worker.oci]\nmax-parallelism = \"two\""),
			file("UTF-16", "\xff\xfed\x00"),
		},
	} {
		for _, s := range settings {
			t.Run(s.says[0], func(t *testing.T) {
				t.Parallel()
				_, err := startWith(t, harness.Buildkitd, s)
				require.ErrorContains(t, err, "it ended at once")
				_, err = startWith(t, harness.Lazylayerd, s)
				require.ErrorContains(t, err, s.says[0])
				require.ErrorContains(t, err, status)
			})
		}
	}
	requireRefusal(t, 2, `no command "nothing"`, "nothing")
}
