package main

import (
	"slices"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
)

// scenario is a workload, the contenders that run it, and the targets that lazylayer should meet.
type scenario struct {
	name       string
	workload   func(*inputs) (measure.Workload, error)
	contenders []measure.Contender
	// once lists contenders that run in the first round only, because they are far behind or only provide a size.
	once []measure.Contender
	// onRequest lists contenders that run only if --contenders names them.
	onRequest []measure.Contender
	// isLong is set for a scenario that runs only if --workloads names it.
	isLong bool
	// exportOnly times the first build's export, and not a second build.
	exportOnly bool
	// isFirst times the first build with its export.
	isFirst bool
	// refusesMounts makes the registry treat each cross-repository blob mount as a new upload.
	refusesMounts bool
	// record, if set, times the export of a build record instead of a build, over a separate link.
	record  *recordedBuild
	targets func(*judge)
}

// all lists the contenders in the order of the report.
func (s scenario) all() []measure.Contender { return slices.Concat(s.contenders, s.once, s.onRequest) }

func of(contenders ...measure.Contender) []measure.Contender { return contenders }

var (
	// Of stargz's two settings, on-demand is at least as fast on every workload whose targets compare with stargz.
	stargz     = measure.StargzOnDemand
	bothStargz = of(measure.Stargz, measure.StargzOnDemand)
	shipping   = of(measure.Lazylayer, measure.Stock, stargz)
	asInReadme = measure.LazylayerAsInReadme
	sharing    = of(asInReadme, measure.LazylayerUndisturbed, measure.Rented)
	scaled     = of(measure.Lazylayer, measure.LazylayerOnPlain)
)

var allScenarios = []scenario{
	{name: "echo", workload: (*inputs).echo, targets: echoTargets,
		contenders: of(measure.Lazylayer, stargz, measure.Warm), once: of(measure.Stock),
		onRequest: of(measure.Stargz, measure.Snapshotter, measure.OldSnapshotter, measure.OldStock, measure.Recompute, measure.LazylayerUpgrading, measure.StockGzip)},
	{name: "ship-deps", workload: shipNode("ship-deps", npmInstall, vendoredSource), targets: beatsRented,
		contenders: of(asInReadme, measure.Rented), once: of(measure.Stock), onRequest: of(measure.Warm)},
	{name: "ship-unpack", workload: shipNode("ship-unpack", unpackInstall, vendoredSource), targets: beatsRented,
		contenders: of(asInReadme, measure.Rented), once: of(measure.Stock), onRequest: of(measure.Warm)},
	{name: "ship-python", workload: (*inputs).shipPython, targets: beatsRented,
		contenders: of(asInReadme, measure.Rented), once: of(measure.Stock), onRequest: of(measure.Warm)},
	{name: "ship-go", workload: (*inputs).shipGo, targets: shipNear(measure.Rented, 1.25),
		contenders: of(asInReadme, measure.Rented), once: of(measure.Stock), onRequest: of(measure.Warm)},
	{name: "ship-edit", workload: shipNode("ship-edit", npmInstall, serverSource), targets: shipNear(measure.Warm, 1.1),
		contenders: of(asInReadme, measure.Warm, measure.Rented), once: of(measure.Stock)},
	{name: "ship-first", workload: shipNode("ship-first", npmInstall, vendoredSource), targets: fasterThanStock(2, asInReadme),
		isFirst: true, contenders: of(asInReadme, measure.Stock)},
	{name: "matrix", workload: (*inputs).matrix, targets: jobsTargets, isLong: true, once: sharing},
	{name: "retry", workload: (*inputs).retry, targets: jobsTargets, isLong: true, once: sharing},
	{name: "wildcards", workload: (*inputs).wildcards, targets: fasterThanStock(1, measure.Lazylayer),
		contenders: of(measure.Lazylayer, measure.Stock), onRequest: of(measure.Warm)},
	{name: "mounts", workload: (*inputs).mounts, targets: mountsTargets,
		contenders: of(measure.LazylayerWithMounts, measure.Warm, measure.Rented), once: of(measure.Stock),
		onRequest: of(measure.LazylayerNewMounts, measure.LazylayerProfiled)},
	{name: "workspace", workload: (*inputs).workspace, targets: workspaceTargets,
		contenders: of(measure.LazylayerWithMounts, measure.Rented), onRequest: of(measure.Warm, measure.Stock)},
	{name: "mount-writes", workload: (*inputs).mountWrites, targets: mountWritesTargets,
		contenders: of(measure.LazylayerWithMounts, measure.Stock), onRequest: of(measure.Warm, measure.Rented)},
	{name: "mount-files", workload: (*inputs).mountFiles, targets: mountFilesTargets,
		contenders: of(measure.LazylayerWithMounts, measure.Warm)},
	{name: "history-of-commits", workload: (*inputs).historyOfCommits, targets: commitsTargets, isLong: true,
		once: of(measure.LazylayerWithMounts, measure.Warm), onRequest: of(measure.Stock)},
	{name: "compile", workload: (*inputs).compile, targets: nearWarm(1.1, measure.LazylayerAtDefaultLevel),
		contenders: of(measure.LazylayerAtDefaultLevel, measure.Warm), once: of(measure.Stock), onRequest: append(of(measure.LazylayerProfiled, measure.Lazylayer), bothStargz...)},
	{name: "stages", workload: (*inputs).stages, targets: nearWarm(1.25, measure.LazylayerProfiled),
		contenders: of(measure.LazylayerProfiled, measure.Warm), once: of(measure.Stock), onRequest: of(measure.Lazylayer)},
	{name: "new-deps", workload: (*inputs).newDeps, targets: fasterThanStock(2.3, measure.Lazylayer),
		contenders: of(measure.Lazylayer, measure.Stock), onRequest: of(measure.Warm)},
	{name: "first", workload: (*inputs).echo, targets: fasterThanStock(1.5, measure.Lazylayer), isFirst: true,
		contenders: of(measure.Lazylayer, measure.Stock), onRequest: of(measure.LazylayerUpgrading, measure.StockGzip)},
	{name: "gha", workload: (*inputs).echo, targets: gitHubTargets, contenders: of(measure.LazylayerOnGitHub, measure.Lazylayer), once: of(measure.StockOnGitHub)},
	{name: "gha-first", workload: (*inputs).echo, targets: gitHubFirstTargets, isFirst: true, contenders: of(measure.LazylayerOnGitHub, measure.StockOnGitHub)},
	{name: "chown", workload: (*inputs).chown, targets: fasterThanStock(1, measure.Lazylayer), contenders: of(measure.Lazylayer, measure.Stock)},
	{name: "small-files", workload: (*inputs).smallFiles, targets: nearWarm(1.25, measure.LazylayerProfiled),
		contenders: of(measure.LazylayerProfiled, measure.Warm), once: of(measure.Stock), onRequest: append(of(measure.Lazylayer), bothStargz...)},
	{name: "read-all", workload: (*inputs).readAll, targets: fasterThanStock(1, measure.Lazylayer),
		contenders: of(measure.Lazylayer, measure.Stock), onRequest: append(of(measure.LazylayerWarm, measure.Warm), bothStargz...)},
	{name: "plain", workload: (*inputs).echo, targets: fasterThanStock(2, measure.LazylayerOnPlain),
		contenders: of(measure.LazylayerOnPlain, measure.Stock), onRequest: of(measure.SnapshotterOnPlain, measure.StargzOnPlain)},
	{name: "local", workload: (*inputs).echo, targets: localTargets,
		contenders: of(measure.LazylayerOnLocal, measure.LazylayerNotKeeping, measure.StockOnLocal)},
	{name: "export", workload: (*inputs).echo, targets: exportTargets, exportOnly: true,
		once: of(measure.Lazylayer, measure.ForcedZstd), onRequest: of(measure.Stargz)},
	{name: "export-packages", workload: (*inputs).exportPackages, targets: packagesTargets, exportOnly: true, once: of(measure.Lazylayer, measure.ForcedZstd)},
	{name: "export-layers", workload: (*inputs).exportLayers, targets: fasterThanStock(1, measure.Lazylayer), exportOnly: true, once: of(measure.Lazylayer, measure.Stock)},
	{name: "push-cache", workload: echoTo(measure.ToCacheRepository), targets: outputTargets,
		contenders: of(measure.Lazylayer, stargz), once: of(measure.Stock), onRequest: of(measure.Stargz)},
	{name: "push-no-mounts", workload: echoTo(measure.ToNewRepository), targets: outputTargets, refusesMounts: true,
		contenders: shipping, onRequest: of(measure.Stargz)},
	{name: "push-second", workload: echoTo(measure.ToSecondRegistry), targets: outputTargets, contenders: shipping, onRequest: of(measure.Stargz)},
	{name: "load", workload: echoTo(measure.ToDockerArchive), targets: outputTargets, contenders: shipping, onRequest: of(measure.Stargz)},
	{name: "scan", workload: (*inputs).scan, targets: fasterThanStock(1, measure.Lazylayer), contenders: of(measure.Lazylayer, measure.Stock)},
	{name: "no-fuse", workload: (*inputs).echo, targets: fasterThanStock(1, measure.NoFUSE, measure.NoFUSEOnPlain),
		contenders: of(measure.NoFUSE, measure.NoFUSEOnPlain, measure.Stock)},
	{name: "scale", workload: scale("scale", scaleFiles, scaleBytes), contenders: scaled, targets: scaleTargets},
	{name: "scale-files", workload: scale("scale-files", 10*scaleFiles, scaleBytes), contenders: scaled, targets: scalingTargets},
	{name: "scale-bytes", workload: scale("scale-bytes", scaleFiles, 10*scaleBytes), contenders: scaled, targets: scalingTargets},
	{name: "history", record: &typicalRecord, targets: historyTargets,
		contenders: of(historyExport, relayedOldBuildx), onRequest: of(oldBuildx, newBuildx)},
	{name: "history-log", record: &longLogRecord, targets: (*judge).oneReadPerBlob,
		once: of(historyExport), onRequest: of(relayedOldBuildx, newBuildx)},
}
