package measure

// This file times builds whose cache has been written by other jobs, or by a build that failed.

import (
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"github.com/lazylayer/lazylayer/internal/harness"
)

// TimeJobs builds each of the workload's jobs once, and then adds up a second build of each. It starts with no cache.
func (l *Lab) TimeJobs(c Contender, w Workload) (total Sample, err error) {
	c.Cache += strings.ToLower(rand.Text())
	if c.Warm {
		if l.warmDirs[c.Name], err = l.Host.TempDir(); err != nil {
			return total, err
		}
		defer func() { err = errors.Join(err, l.ForgetWarmStates()) }()
	}
	for _, isTimed := range []bool{false, true} {
		for i, job := range w.Jobs {
			var flags []string
			if c.Export != "" && c.Undisturbed {
				flags = harness.CacheFlags(l.Ref(c, w, fmt.Sprint("job-", i)), c.Export)
			} else if c.Export != "" {
				flags = harness.CacheFlags(l.Ref(c, w, workingTag), c.Export)
			}
			mustFail := !isTimed && job.FailingCheckout != nil && !c.Undisturbed
			if mustFail {
				job.Checkout = job.FailingCheckout
			}
			sample, err := l.Build(c, job, flags...)
			switch {
			case mustFail && !strings.Contains(sample.Progress, "exit code: 1"):
				return total, errors.Join(errors.New("the first build's test did not fail"), err)
			case !mustFail && err != nil:
				return total, err
			case isTimed:
				total.add(sample)
			}
		}
	}
	return total, nil
}
