package buildkitd

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/platforms"
	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/cmd/buildkitd/config"
	"github.com/moby/buildkit/executor/oci"
	dockerfileversion "github.com/moby/buildkit/frontend/dockerfile/version"
	"github.com/moby/buildkit/solver/llbsolver/cdidevices"
	"github.com/moby/buildkit/util/archutil"
	"github.com/moby/buildkit/util/disk"
	"github.com/moby/buildkit/util/network/cniprovider"
	"github.com/moby/buildkit/util/network/netproviders"
	"github.com/moby/buildkit/version"
	"github.com/moby/buildkit/worker/base"
	"github.com/moby/buildkit/worker/runc"
	"github.com/moby/sys/user"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/sirupsen/logrus"
	"golang.org/x/sync/semaphore"
	"tags.cncf.io/container-device-interface/pkg/cdi"
)

// WorkerOptions returns the options of the OCI worker, which keeps its state under root.
func (d *Daemon) WorkerOptions(
	root string, snapshotter runc.SnapshotterFactory, hosts docker.RegistryHosts,
) (options base.WorkerOpt, err error) {
	settings := d.Config.Workers.OCI
	devices, err := deviceManager(d.Config.CDI)
	if err != nil {
		return options, err
	}
	var remapping *user.IdentityMapping
	if name, _, _ := strings.Cut(settings.UserRemapUnsupported, ":"); name != "" {
		mapping, err := user.LoadIdentityMapping(name)
		if err != nil {
			return options, fmt.Errorf("worker.oci.userRemapUnsupported: %w", err)
		}
		remapping = &mapping
	}
	processMode := oci.ProcessSandbox
	if settings.NoProcessSandbox {
		logrus.Warn("there is no process sandbox: a step can kill, and maybe trace, any process that the daemon can")
		processMode = oci.NoProcessSandbox
	}
	var parallelism *semaphore.Weighted
	if settings.MaxParallelism > 0 {
		parallelism = semaphore.NewWeighted(int64(settings.MaxParallelism))
	}
	network := netproviders.Opt{Mode: settings.Mode, CNI: cniprovider.Opt{
		Root: d.Config.Root, ConfigPath: settings.CNIConfigPath, BinaryDir: settings.CNIBinaryPath,
		PoolSize: settings.CNIPoolSize, BridgeName: settings.BridgeName, BridgeSubnet: settings.BridgeSubnet,
	}}

	options, err = runc.NewWorkerOpt(root, snapshotter, settings.Rootless, processMode, settings.Labels, remapping,
		network, (*oci.DNSConfig)(d.Config.DNS), settings.Binary, settings.ApparmorProfile, settings.SELinux, parallelism,
		d.Config.OTEL.SocketPath, settings.DefaultCgroupParent, devices, d.compaction...)
	if err != nil {
		return options, err
	}
	options.Platforms, err = d.platforms()
	if err != nil {
		return options, err
	}
	if len(settings.Platforms) > 0 {
		archutil.WarnIfUnsupported(options.Platforms)
	}
	options.RegistryHosts = hosts
	options.GCPolicy = gcPolicy(settings.GCConfig, d.Config.Root)
	options.BuildkitVersion = client.BuildkitVersion{
		Package: version.Package, Version: version.Version, Revision: version.Revision,
		DockerfileVersion: dockerfileversion.Version(),
	}
	return options, nil
}

func workerPlatforms(configured []string) ([]ocispec.Platform, error) {
	offered, err := platforms.ParseAll(configured)
	if err != nil {
		return nil, fmt.Errorf("--oci-worker-platform or worker.oci.platforms: %w", err)
	}
	if len(offered) == 0 {
		offered = archutil.SupportedPlatforms(false)
	}
	normalized := make([]ocispec.Platform, len(offered))
	for i, platform := range offered {
		normalized[i] = platforms.Normalize(platform)
	}
	return normalized, nil
}

// deviceManager returns nil if CDI is turned off.
func deviceManager(settings config.CDIConfig) (*cdidevices.Manager, error) {
	if settings.Disabled != nil && *settings.Disabled {
		return nil, nil
	}
	specs, err := cdi.NewCache(cdi.WithSpecDirs(settings.SpecDirs...))
	if err == nil {
		err = specs.Refresh()
	}
	if err != nil {
		return nil, fmt.Errorf("reading CDI specifications: %w", err)
	}
	for path, errs := range specs.GetErrors() {
		if _, err := os.Stat(path); err == nil { // on most hosts, none of the directories exists
			logrus.Warnf("CDI specifications in %s: %v", path, errs)
		}
	}
	return cdidevices.NewManager(specs, settings.AutoAllowed), nil
}

func gcPolicy(settings config.GCConfig, root string) (policy []client.PruneInfo) {
	if !onByDefault(settings.GC) {
		return nil
	}
	space, _ := disk.GetDiskStat(root) // if the disk's size is unknown, percentages fall back to fixed sizes
	rules := settings.GCPolicy
	if len(rules) == 0 {
		rules = config.DefaultGCPolicy(settings, space)
	}
	for _, rule := range rules {
		reserved := cmp.Or(rule.ReservedSpace, rule.KeepBytes) //nolint:staticcheck // old files still have keepBytes
		policy = append(policy, client.PruneInfo{
			All:           rule.All,
			Filter:        rule.Filters,
			KeepDuration:  rule.KeepDuration.Duration,
			ReservedSpace: reserved.AsBytes(space),
			MinFreeSpace:  rule.MinFreeSpace.AsBytes(space),
			MaxUsedSpace:  rule.MaxUsedSpace.AsBytes(space),
		})
	}
	return policy
}
