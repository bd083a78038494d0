// Command upstream runs BuildKit's own client and Dockerfile integration tests against stock
// buildkitd and against lazylayerd, and fails on a test that only stock passes.
//
// The tests are compiled from BuildKit's Go module. They need root, and run in a network
// namespace with only loopback, on stand-ins for the images that they name.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"regexp"
	"time"

	"github.com/lazylayer/lazylayer/internal/harness"
)

type options struct {
	filter     string
	logDir     string
	reuseStock bool
}

func main() {
	log.SetFlags(0)
	var o options
	flag.StringVar(&o.filter, "run", "", "run only the tests whose name, such as TestSSHMount, matches `REGEXP`")
	flag.StringVar(&o.logDir, "logs", "", "keep logs and stock's results in `DIR` (default: upstream, in the work directory)")
	flag.BoolVar(&o.reuseStock, "reuse-stock", false, "take stock's results from the last full run with the same -logs")
	flag.Parse()
	if _, err := regexp.Compile(o.filter); err != nil || flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(o); err != nil {
		log.Fatal("upstream: ", err)
	}
}

func run(o options) (err error) {
	if os.Geteuid() != 0 {
		return errors.New("BuildKit's tests need root")
	}
	host, err := harness.NewHost()
	if err != nil {
		return err
	}
	if o.logDir == "" {
		o.logDir = filepath.Join(host.WorkDir, "upstream")
	}
	if o.logDir, err = filepath.Abs(o.logDir); err != nil {
		return err
	}
	scratch, err := host.TempDir()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, host.RemoveAll(scratch)) }()
	start := time.Now()
	r, err := newRunner(host, scratch, o.logDir)
	if err != nil {
		return err
	}
	err = compare(r, o)
	fmt.Printf("It took %s. The logs are in %s.\n", time.Since(start).Round(time.Second), o.logDir)
	return err
}

func compare(r *runner, o options) error {
	isFullRun := o.filter == ""
	stock, err := stockResults(r, o)
	if err != nil {
		return err
	}
	fmt.Println("stock:     ", stock)
	if err := checkEnoughPassed(stock, isFullRun); err != nil {
		return err
	}
	ours, err := r.runAll(lazylayerd, o.filter)
	if err != nil {
		return err
	}
	fmt.Println("lazylayerd:", ours)
	lazinessErr := checkLaziness(r.summaryFile(), isFullRun)
	printNames("pass only on lazylayerd", ours.passedButNotIn(stock))

	differing, flaky, err := rerunDifferences(stock.passedButNotIn(ours), r.rerun)
	if err != nil {
		return err
	}
	printNames("are flaky: in the reruns lazylayerd always passed, or stock failed too", flaky)
	printNames("pass only on stock", differing)
	if len(differing) > 0 {
		return errors.Join(lazinessErr, fmt.Errorf("%d of %d tests pass only on stock", len(differing), stock.count(passed)))
	}
	fmt.Println("No test passes only on stock.")
	return lazinessErr
}

// stockResults runs the tests on stock, or loads saved results. It saves the results of a full run for a later
// -reuse-stock.
func stockResults(r *runner, o options) (results, error) {
	saved := filepath.Join(o.logDir, "stock.json")
	if o.reuseStock {
		log.Printf("reusing %s", saved)
		all, err := loadResults(saved, r.fingerprint)
		return all.matching(regexp.MustCompile(o.filter)), err
	}
	stock, err := r.runAll(stockBuildkitd, o.filter)
	if err == nil && o.filter == "" {
		err = saveResults(saved, r.fingerprint, stock)
	}
	return stock, err
}

func printNames(what string, tests []testName) {
	if len(tests) > 0 {
		fmt.Printf("%d %s:\n", len(tests), what)
	}
	for _, test := range tests {
		fmt.Println("  " + test)
	}
}
