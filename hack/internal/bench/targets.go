package main

import (
	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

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
	j.atMostTimes(measure.Lazylayer, measure.Warm, 1.25)
	j.faster(measure.Lazylayer, j.fasterStargz(), 2)
	if ours, ran := j.result(measure.Lazylayer); ran {
		j.atMost("percent of the cache fetched", 100*ours.BytesDown/float64(ours.CacheBytes), 1)
	}
}

func mountsTargets(j *judge) {
	j.atMostTimes(measure.LazylayerWithMounts, measure.Warm, 1.25)
	j.faster(measure.LazylayerWithMounts, measure.Stock, 18)
	if ours, ran := j.result(measure.LazylayerWithMounts); ran {
		j.atMost("percent of the mounts sent again", 100*ours.SentOfMounts/float64(ours.MountBytes), 5)
	}
}

func beatsRented(j *judge) {
	j.faster(asInReadme, measure.Rented, 1.5)
	shipTargets(j)
}

func shipNear(peer measure.Contender, limit float64) func(*judge) {
	return func(j *judge) {
		j.atMostTimes(asInReadme, peer, limit)
		shipTargets(j)
	}
}

func shipTargets(j *judge) {
	j.faster(asInReadme, measure.Stock, 1)
	j.compare(asInReadme, measure.Stock, func(ours, stock result) {
		j.atMost("times stock's cache, without mounts", float64(ours.CacheBytes-ours.MountBytes)/float64(stock.CacheBytes), 1.15)
	})
}

func jobsTargets(j *judge) {
	j.atMostTimes(asInReadme, measure.LazylayerUndisturbed, 1.25)
	j.compare(asInReadme, measure.Rented, func(ours, rented result) {
		j.atMost("steps that run, but that rented caches", ours.StepsRun-rented.StepsRun, 0)
	})
}

func commitsTargets(j *judge) { j.atMostTimes(measure.LazylayerWithMounts, measure.Warm, 1.2) }

func workspaceTargets(j *judge) { j.faster(measure.LazylayerWithMounts, measure.Rented, 2) }

func mountWritesTargets(j *judge) {
	j.atMostTimes(measure.LazylayerWithMounts, measure.Stock, 1)
	j.atMostTimes(measure.LazylayerWithMounts, measure.Contender{Name: measure.LazylayerWithMounts.Name + beforeSuffix}, 1)
}

func mountFilesTargets(j *judge) {
	j.compare(measure.LazylayerWithMounts, measure.Warm, func(ours, warm result) {
		j.atMost(ours.Contender+": MiB more than warm at peak", (ours.PeakMemory-warm.PeakMemory)/(1<<20), 100)
	})
}

func nearWarm(limit float64, ours measure.Contender) func(*judge) {
	return func(j *judge) { j.atMostTimes(ours, measure.Warm, limit) }
}

func fasterThanStock(limit float64, ours ...measure.Contender) func(*judge) {
	return func(j *judge) {
		for _, contender := range ours {
			j.faster(contender, measure.Stock, limit)
		}
	}
}

func gitHubTargets(j *judge) { j.atMostTimes(measure.LazylayerOnGitHub, measure.Lazylayer, 1.5) }

func gitHubFirstTargets(j *judge) { j.faster(measure.LazylayerOnGitHub, measure.StockOnGitHub, 2) }

func localTargets(j *judge) { j.faster(measure.LazylayerOnLocal, measure.StockOnLocal, 1) }

func exportTargets(j *judge) {
	j.compare(measure.Lazylayer, measure.ForcedZstd, func(ours, peer result) {
		j.atMost("times the size of "+peer.Contender, float64(ours.CacheBytes)/float64(peer.CacheBytes), 1.1)
	})
}

func packagesTargets(j *judge) {
	j.compare(measure.Lazylayer, measure.ForcedZstd, func(ours, peer result) {
		j.atMost("times the largest layer of "+peer.Contender, float64(ours.LargestLayerBytes)/float64(peer.LargestLayerBytes), 1.5)
	})
}

func outputTargets(j *judge) {
	j.faster(measure.Lazylayer, measure.Stock, 2)
	j.faster(measure.Lazylayer, j.fasterStargz(), 1)
}

// scaleTargets uses LazylayerOnPlain in place of stock for the bytes fetched, because it downloads stock's whole
// cache.
func scaleTargets(j *judge) { j.fetchesLike(measure.Lazylayer, measure.LazylayerOnPlain) }

func scalingTargets(j *judge) {
	scaleTargets(j)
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
	j.oneReadPerBlob()
}

func (j *judge) oneReadPerBlob() {
	for _, contender := range []measure.Contender{historyExport, relayedOldBuildx} {
		if ours, ran := j.result(contender); ran {
			j.atMost(ours.Contender+": Content/Read calls per blob", ours.ContentReads/float64(ours.RecordBlobs), 1)
		}
	}
}

// judge checks the targets for one workload on one link. It compares only contenders that ran.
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

// resources checks the memory and download targets that apply to every workload.
func (j *judge) resources(contenders []measure.Contender) {
	for _, c := range contenders {
		if c.Program == harness.Lazylayerd {
			j.fetchesLike(c, measure.Stock)
			for _, stock := range of(measure.Stock, measure.ForcedZstd, measure.StockOnGitHub) {
				j.compare(c, stock, func(ours, stock result) {
					j.atMost(ours.Contender+": MiB more than "+stock.Contender+" at peak", (ours.PeakMemory-stock.PeakMemory)/(1<<20), 100)
				})
			}
		}
	}
}

func (j *judge) fetchesLike(ours, stock measure.Contender) {
	j.compare(ours, stock, func(our, their result) {
		j.atMost(ours.Name+": times the bytes that stock fetches", our.BytesDown/their.BytesDown, 1.15)
	})
}

func (j *judge) fasterStargz() (best measure.Contender) {
	for _, peer := range bothStargz {
		leader, anyRan := j.result(best)
		if their, ran := j.result(peer); ran && (!anyRan || their.Seconds < leader.Seconds) {
			best = peer
		}
	}
	return best
}

func (j *judge) faster(ours, peer measure.Contender, limit float64) {
	j.compare(ours, peer, func(our, their result) {
		j.atLeast(ours.Name+": times faster than "+peer.Name, their.Seconds/our.Seconds, limit)
	})
}

func (j *judge) atMostTimes(ours, peer measure.Contender, limit float64) {
	j.compare(ours, peer, func(our, their result) { j.atMost(ours.Name+": times "+peer.Name, our.Seconds/their.Seconds, limit) })
}
