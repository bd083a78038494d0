package buildkitd

import (
	"errors"
	"slices"
)

// Closers holds the functions that undo the start-up steps. They run in reverse order.
type Closers []func() error

// Add registers the function that undoes one step.
func (c *Closers) Add(closer func() error) { *c = append(*c, closer) }

// Close runs all the functions, last one first, and joins their errors.
func (c *Closers) Close() (err error) {
	for _, closer := range slices.Backward(*c) {
		err = errors.Join(err, closer())
	}
	return err
}
