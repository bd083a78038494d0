package buildkitd

import (
	"errors"
)

// Closers undoes a start-up, last step first.
type Closers []func() error

// Add adds a step.
func (c *Closers) Add(closer func() error) { *c = append(*c, closer) }

// Close runs them all.
func (c *Closers) Close() (err error) {
	for i := len(*c) - 1; i >= 0; i-- {
		err = errors.Join(err, (*c)[i]())
	}
	return err
}
