package main

import (
	"errors"
	"log"
	"runtime/debug"
	"slices"
	"time"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// runScenario adds one scenario's results on every link to the report.
func runScenario(s scenario, in *inputs, o options, results *report) (err error) {
	if s = o.lineUp(s); len(s.all()) == 0 {
		return nil
	}
	if s.record != nil {
		return runHistory(s, in, o, results)
	}
	lab := in.lab
	if s.refusesMounts {
		undo, err := lab.RefuseMounts()
		if err != nil {
			return err
		}
		defer undo()
	}
	workload, err := s.workload(in)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, lab.ForgetWarmStates()) }()
	lab.Link.SetShape(loopback.shape)
	timeOne := lab.TimeExport
	switch {
	case workload.Contexts != nil:
		return timeSeries(s, workload, lab, o, results)
	case workload.Jobs != nil:
		timeOne = func(c measure.Contender, w measure.Workload, _ time.Duration) (measure.Sample, error) {
			return lab.TimeJobs(c, w)
		}
	case s.isFirst:
		timeOne = lab.TimeFirst
	case !s.exportOnly:
		timeOne = lab.Time
		for _, contender := range s.all() {
			if err := lab.Prepare(contender, workload); err != nil {
				return err
			}
		}
	}
	debug.FreeOSMemory() // free the images' tars now, so that no GC slows the relay during a timed build

	for _, link := range o.links {
		lab.Link.SetShape(link.shape)
		samples, err := takeTurns(s, o.runs, func(c measure.Contender, patience time.Duration) (measure.Sample, error) {
			sample, err := timeOne(c, workload, patience)
			log.Printf("%s on %s: %s %.3f s", s.name, link.name, c.Name, sample.Build.Seconds())
			o.logDetails(sample)
			return sample, err
		})
		if err != nil {
			return err
		}
		results.add(s, link.name, samples)
	}
	return nil
}

// timeSeries runs only one round, because each build in the series depends on the earlier builds.
func timeSeries(s scenario, workload measure.Workload, lab *measure.Lab, o options, results *report) error {
	debug.FreeOSMemory()
	for _, link := range o.links {
		lab.Link.SetShape(link.shape)
		totals, err := lab.TimeSeries(s.all(), workload)
		if err != nil {
			return err
		}
		samples := map[string][]measure.Sample{}
		for i, c := range s.all() {
			samples[c.Name] = totals[i : i+1]
			o.logDetails(totals[i])
		}
		results.add(s, link.name, samples)
	}
	return nil
}

func (o options) logDetails(sample measure.Sample) {
	if o.requests {
		log.Print(sample.Progress)
		logRequests(sample.Traffic.Requests)
	}
}

func hasName(name string) func(measure.Contender) bool {
	return func(c measure.Contender) bool { return c.Name == name }
}

// lineUp returns the scenario with only the contenders that should run. A contender that the flags name runs in every
// round.
func (o options) lineUp(s scenario) scenario {
	if o.contenders != nil {
		s.contenders, s.once = slices.DeleteFunc(s.all(), func(c measure.Contender) bool { return !slices.Contains(o.contenders, c.Name) }), nil
	}
	s.onRequest = nil
	if o.before != "" {
		s.contenders, s.once = withEarlierBinary(s.contenders, o.before), withEarlierBinary(s.once, o.before)
	}
	return s
}

const beforeSuffix = "-before"

// withEarlierBinary adds, after each lazylayerd contender, a copy that runs the binary at path with separate caches.
func withEarlierBinary(contenders []measure.Contender, path string) (all []measure.Contender) {
	for _, c := range contenders {
		if all = append(all, c); c.Program == harness.Lazylayerd {
			c.Name, c.Cache, c.Program = c.Name+beforeSuffix, c.Cache+beforeSuffix, harness.PrebuiltLazylayerd(path)
			all = append(all, c)
		}
	}
	return all
}

// shortBuild is the duration below which a build is noisy and cheap, and so runs three times in each turn.
const shortBuild = 2 * time.Second

// takeTurns runs the contenders in rounds, and returns their samples by name. A different contender goes first in
// each round.
//
// Only the faster of stargz's two settings counts, and the slower can take minutes. So a setting that is far behind
// in the first round is dropped from the other rounds.
func takeTurns(s scenario, rounds int, timeOne func(measure.Contender, time.Duration) (measure.Sample, error)) (map[string][]measure.Sample, error) {
	farBehind := func(ahead time.Duration) time.Duration { return ahead*3/2 + time.Second }
	defaults, onDemand := measure.Stargz.Name, measure.StargzOnDemand.Name
	samples, contenders := map[string][]measure.Sample{}, s.all()
	for round := range rounds {
		if round == 1 {
			contenders = slices.DeleteFunc(contenders, func(c measure.Contender) bool { return slices.ContainsFunc(s.once, hasName(c.Name)) })
		}
		out := ""
		for turn := range contenders {
			c := contenders[(round+turn)%len(contenders)]
			var patience time.Duration
			if round == 0 && c.Name == onDemand && samples[defaults] != nil {
				patience = farBehind(samples[defaults][0].Build)
			}
			sample, err := timeOne(c, patience)
			switch {
			case errors.Is(err, harness.ErrOutOfPatience):
				out = onDemand
			case err != nil:
				return nil, err
			case patience > 0 && samples[defaults][0].Build > farBehind(sample.Build):
				out = defaults
			}
			samples[c.Name] = append(samples[c.Name], sample)
			for extra := 0; extra < 2 && !s.isLong && samples[c.Name][0].Build < shortBuild; extra++ {
				if sample, err = timeOne(c, 0); err != nil {
					return nil, err
				}
				samples[c.Name] = append(samples[c.Name], sample)
			}
		}
		if out != "" {
			log.Printf("%s is far behind stargz's other setting, and is left out", out)
			delete(samples, out)
			contenders = slices.DeleteFunc(slices.Clone(contenders), hasName(out))
		}
	}
	return samples, nil
}

func logRequests(requests []harness.Request) {
	for _, r := range requests {
		log.Printf("  %4d ms  %-4s %.60s %s", r.Time.Sub(requests[0].Time).Milliseconds(), r.Method, r.URI, r.Range)
	}
}
