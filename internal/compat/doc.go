// Package compat holds what we assume of BuildKit beyond its API: private labels, keys and
// paths, the order of its calls, and its faults that we work around.
//
// Each assumption has a test here, whose name starts with TestAssume, against the BuildKit that
// is linked in. After an upgrade, one that fails says what has changed. Code elsewhere that
// relies on an order of calls names its test in a comment.
package compat
