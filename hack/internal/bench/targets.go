package main

import "github.com/lazylayer/lazylayer/hack/internal/measure"

type target struct {
	Workload string  `json:"workload"`
	Link     string  `json:"link"`
	Name     string  `json:"name"`
	Measured float64 `json:"measured"`
	Relation string  `json:"relation"`
	Limit    float64 `json:"limit"`
	Met      bool    `json:"met"`
}

func echoTargets(j *judge) {
	againstStock, againstStargz := 40.0, 2.5
	if j.link == cloud.name {
		againstStock, againstStargz = 30, 2
	}
	j.against(measure.Lazylayer, measure.Stock, againstStock, againstStargz)
	if ours, ran := j.result(measure.Lazylayer); ran {
		j.atMost("percent of the cache fetched", 100*ours.BytesDown/float64(ours.CacheBytes), 1)
		j.atMost("layers uploaded again", float64(ours.LayersResent), 0)
		j.atMost("requests of all kinds per layer", ours.Requests/float64(ours.CacheLayers), 3)
	}
	for _, behindSocket := range []measure.Contender{measure.Snapshotter, measure.OldSnapshotter} {
		j.compare(behindSocket, measure.Lazylayer, func(ours, builtIn result) {
			j.atMost(ours.Contender+": times "+builtIn.Contender, ours.Seconds/builtIn.Seconds, 1.25)
		})
	}
}

func compileTargets(j *judge) {
	j.against(measure.LazylayerProfiled, measure.Stock, 4, 2)
	j.nearWarm(measure.LazylayerProfiled, 1.5)
}

func smallFilesTargets(j *judge) { j.against(measure.LazylayerProfiled, measure.Stock, 4, 2) }

func readAllTargets(j *judge) {
	j.against(measure.Lazylayer, measure.Stock, 1, 1.5)
	j.nearWarm(measure.LazylayerWarm, 1.05)
}

func plainTargets(j *judge) {
	j.against(measure.LazylayerOnPlain, measure.Stock, 2, 2)
	j.compare(measure.SnapshotterOnPlain, measure.Stock, func(ours, stock result) {
		j.atLeast(ours.Contender+": times faster than stock", stock.Seconds/ours.Seconds, 2)
	})
}

func exportTargets(j *judge) {
	j.against(measure.Lazylayer, measure.ForcedZstd, 1, 3)
	j.compare(measure.Lazylayer, measure.ForcedZstd, func(ours, peer result) {
		j.atMost("times the size of "+peer.Contender, float64(ours.CacheBytes)/float64(peer.CacheBytes), 1.15)
	})
}

func outputTargets(j *judge) {
	j.against(measure.Lazylayer, measure.Stock, 2, 1)
	j.compare(measure.Lazylayer, measure.Stock, func(ours, stock result) {
		j.atMost("times stock's bytes fetched", ours.BytesDown/stock.BytesDown, 1.1)
	})
}

func scanTargets(j *judge) { j.against(measure.Lazylayer, measure.Stock, 1, 1) }

func noFUSETargets(j *judge) {
	for _, contender := range []measure.Contender{measure.NoFUSE, measure.NoFUSEOnPlain} {
		j.compare(contender, measure.Stock, func(ours, stock result) {
			j.atLeast(ours.Contender+": times faster than stock", stock.Seconds/ours.Seconds, 2)
			j.atMost(ours.Contender+": MiB more than stock at peak", (ours.PeakMemory-stock.PeakMemory)/(1<<20), 100)
		})
	}
}

func scalingTargets(j *judge) {
	for _, contender := range scaled {
		small, smallRan := j.report.find("scale", j.link, contender.Name)
		if large, ran := j.result(contender); ran && smallRan {
			j.atMost(contender.Name+": times the time at a tenth", large.Seconds/small.Seconds, 10)
			j.atMost(contender.Name+": times the memory at a tenth", large.PeakMemory/small.PeakMemory, 10)
		}
	}
}

func historyTargets(j *judge) {
	if ours, ran := j.result(historyExport); ran {
		j.atMost("seconds", ours.Seconds, 1.5)
	}
	if old, ran := j.result(oldBuildx); ran {
		j.atLeast("Content/Read calls that the record costs "+old.Contender, old.ContentReads, 200)
	}
	j.oneReadPerBlob()
	j.faster(historyExport, oldBuildx, 15)
	j.faster(historyExport, newBuildx, 1.5)
	j.compare(relayedOldBuildx, oldBuildx, func(relayed, direct result) {
		j.atLeast(relayed.Contender+": times faster than without", direct.Seconds/relayed.Seconds, 8)
	})
}

func longLogTargets(j *judge) {
	j.oneReadPerBlob()
	if ours, ran := j.result(historyExport); ran {
		j.atLeast("MB in the record", ours.BytesDown/1e6, 200)
		j.atMost("MiB at peak", ours.PeakMemory/(1<<20), 100)
	}
}

func (j *judge) oneReadPerBlob() {
	for _, contender := range []measure.Contender{historyExport, relayedOldBuildx} {
		if ours, ran := j.result(contender); ran {
			j.atMost(ours.Contender+": Content/Read calls per blob", ours.ContentReads/float64(ours.RecordBlobs), 1)
		}
	}
}

// judge sets targets for one workload on one link, between those that ran.
type judge struct {
	report         *report
	workload, link string
}

func (j *judge) result(c measure.Contender) (result, bool) {
	return j.report.find(j.workload, j.link, c.Name)
}

func (j *judge) compare(ours, peer measure.Contender, check func(ours, peer result)) {
	our, weRan := j.result(ours)
	if their, ran := j.result(peer); ran && weRan {
		check(our, their)
	}
}

func (j *judge) atMost(name string, measured, limit float64) {
	j.report.Targets = append(j.report.Targets, target{j.workload, j.link, name, measured, "<=", limit, measured <= limit})
}

func (j *judge) atLeast(name string, measured, limit float64) {
	j.report.Targets = append(j.report.Targets, target{j.workload, j.link, name, measured, ">=", limit, measured >= limit})
}

// against holds the targets that every workload has.
func (j *judge) against(ours, stock measure.Contender, timesStock, timesStargz float64) {
	j.faster(ours, stock, timesStock)
	var best measure.Contender
	for _, peer := range []measure.Contender{measure.Stargz, measure.StargzOnDemand, measure.StargzOnPlain} {
		leader, anyRan := j.result(best)
		if their, ran := j.result(peer); ran && (!anyRan || their.Seconds < leader.Seconds) {
			best = peer
		}
	}
	j.faster(ours, best, timesStargz)
	j.compare(ours, stock, func(ours, stock result) {
		j.atMost("seconds more than stock to start", ours.StartSeconds-stock.StartSeconds, 0.1)
		j.atMost("seconds more than stock to exit", ours.ExitSeconds-stock.ExitSeconds, 0.1)
	})
	for _, variant := range []measure.Contender{measure.Lazylayer, measure.LazylayerProfiled, measure.LazylayerOnPlain} {
		j.compare(variant, stock, func(ours, stock result) {
			j.atMost(ours.Contender+": MiB more than stock at peak", (ours.PeakMemory-stock.PeakMemory)/(1<<20), 100)
		})
	}
}

func (j *judge) faster(ours, peer measure.Contender, limit float64) {
	j.compare(ours, peer, func(our, their result) {
		j.atLeast("times faster than "+peer.Name, their.Seconds/our.Seconds, limit)
		// A target that not even a warm builder reaches gives way to one near that floor.
		if floor, ran := j.result(measure.Warm); ran && their.Seconds/limit < floor.Seconds {
			j.atMost("  that lies under the floor: times warm", our.Seconds/floor.Seconds, 1.25)
		}
	})
}

func (j *judge) nearWarm(ours measure.Contender, limit float64) {
	j.compare(ours, measure.Warm, func(ours, warm result) { j.atMost(ours.Contender+": times warm", ours.Seconds/warm.Seconds, limit) })
}
