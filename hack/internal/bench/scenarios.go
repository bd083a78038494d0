package main

import "github.com/lazylayer/lazylayer/hack/internal/measure"

// scenario is a workload, who runs it, and what lazylayer is to reach.
type scenario struct {
	name       string
	workload   func(*inputs) (measure.Workload, error)
	contenders []measure.Contender
	// exportOnly times the first build's export, and not a second build.
	exportOnly bool
	// refusesMounts makes the registry take each cross-repository mount for an upload.
	refusesMounts bool
	// record times the export of a build record, over a link of its own, and not a build.
	record  *recordedBuild
	targets func(*judge)
}

var (
	peers    = []measure.Contender{measure.Stock, measure.Stargz, measure.StargzOnDemand, measure.Warm}
	shipping = []measure.Contender{measure.Lazylayer, measure.Stock, measure.Stargz, measure.StargzOnDemand}
	scaled   = []measure.Contender{measure.Lazylayer, measure.LazylayerOnPlain}
)

func withPeers(others ...measure.Contender) []measure.Contender { return append(others, peers...) }

var allScenarios = []scenario{
	{name: "echo", workload: (*inputs).echo, targets: echoTargets,
		contenders: withPeers(measure.Lazylayer, measure.Snapshotter, measure.OldSnapshotter, measure.OldStock, measure.Recompute)},
	{name: "compile", workload: (*inputs).compile, targets: compileTargets,
		contenders: withPeers(measure.LazylayerProfiled, measure.Lazylayer)},
	{name: "small-files", workload: (*inputs).smallFiles, targets: smallFilesTargets,
		contenders: withPeers(measure.LazylayerProfiled, measure.Lazylayer)},
	{name: "read-all", workload: (*inputs).readAll, targets: readAllTargets,
		contenders: withPeers(measure.Lazylayer, measure.LazylayerWarm)},
	{name: "plain", workload: (*inputs).echo, targets: plainTargets,
		contenders: []measure.Contender{measure.LazylayerOnPlain, measure.SnapshotterOnPlain, measure.Stock, measure.StargzOnPlain}},
	{name: "export", workload: (*inputs).echo, targets: exportTargets, exportOnly: true,
		contenders: []measure.Contender{measure.Lazylayer, measure.ForcedZstd, measure.Stargz}},
	{name: "push-cache", workload: echoTo(measure.ToCacheRepository), contenders: shipping, targets: outputTargets},
	{name: "push-no-mounts", workload: echoTo(measure.ToNewRepository), contenders: shipping, targets: outputTargets, refusesMounts: true},
	{name: "push-second", workload: echoTo(measure.ToSecondRegistry), contenders: shipping, targets: outputTargets},
	{name: "load", workload: echoTo(measure.ToDockerArchive), contenders: shipping, targets: outputTargets},
	{name: "scan", workload: (*inputs).scan, targets: scanTargets,
		contenders: []measure.Contender{measure.Lazylayer, measure.Stock}},
	{name: "no-fuse", workload: (*inputs).echo, targets: noFUSETargets,
		contenders: []measure.Contender{measure.NoFUSE, measure.NoFUSEOnPlain, measure.Stock}},
	{name: "scale", workload: scale("scale", scaleFiles, scaleBytes), contenders: scaled, targets: func(*judge) {}},
	{name: "scale-files", workload: scale("scale-files", 10*scaleFiles, scaleBytes), contenders: scaled, targets: scalingTargets},
	{name: "scale-bytes", workload: scale("scale-bytes", scaleFiles, 10*scaleBytes), contenders: scaled, targets: scalingTargets},
	{name: "history", record: &typicalRecord, targets: historyTargets,
		contenders: []measure.Contender{historyExport, relayedOldBuildx, oldBuildx, newBuildx}},
	{name: "history-log", record: &longLogRecord, targets: longLogTargets,
		contenders: []measure.Contender{historyExport, relayedOldBuildx, newBuildx}},
}
