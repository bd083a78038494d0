package main

import "github.com/lazylayer/lazylayer/hack/internal/measure"

type target struct {
	Link     string  `json:"link"`
	Name     string  `json:"name"`
	Measured float64 `json:"measured"`
	Relation string  `json:"relation"`
	Limit    float64 `json:"limit"`
	Met      bool    `json:"met"`
}

// speedups are how many times faster than each peer lazylayer is to be on echo.
var speedups = map[string]struct{ stock, stargz float64 }{"loopback": {40, 2.5}, "cloud": {30, 2}}

// echoTargets judges lazylayer against those of its peers that ran.
func echoTargets(link string, results map[string]result) (targets []target) {
	ours, ran := results[measure.Lazylayer.Name]
	if !ran {
		return nil
	}
	atMost := func(name string, measured, limit float64) {
		targets = append(targets, target{link, name, measured, "<=", limit, measured <= limit})
	}
	faster := func(peer result, limit float64) {
		measured := peer.Seconds / ours.Seconds
		targets = append(targets, target{link, "times faster than " + peer.Contender, measured, ">=", limit, measured >= limit})
		// A target that not even a warm builder reaches gives way to one near that floor.
		if floor, ran := results[measure.Warm.Name]; ran && peer.Seconds/limit < floor.Seconds {
			atMost("  that lies under the floor: times warm", ours.Seconds/floor.Seconds, 1.25)
		}
	}
	if stock, ran := results[measure.Stock.Name]; ran {
		faster(stock, speedups[link].stock)
		atMost("seconds more than stock to start", ours.StartSeconds-stock.StartSeconds, 0.1)
		atMost("seconds more than stock to exit", ours.ExitSeconds-stock.ExitSeconds, 0.1)
		atMost("MiB more than stock at peak", (ours.PeakMemory-stock.PeakMemory)/(1<<20), 100)
	}
	best, ran := results[measure.Stargz.Name]
	if other, otherRan := results[measure.StargzOnDemand.Name]; otherRan && (!ran || other.Seconds < best.Seconds) {
		best, ran = other, true
	}
	if ran {
		faster(best, speedups[link].stargz)
	}
	atMost("percent of the cache fetched", 100*ours.BytesDown/float64(ours.CacheBytes), 1)
	atMost("layers uploaded again", float64(ours.LayersResent), 0)
	atMost("requests of all kinds per layer", ours.Requests/float64(ours.CacheLayers), 3)
	return targets
}
