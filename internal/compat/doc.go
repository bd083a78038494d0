// Package compat holds our assumptions about BuildKit beyond its API: private labels, keys and paths, the order of its
// calls, and the bugs that we work around.
//
// Each assumption has a test here, whose name starts with TestAssume, against the BuildKit that is linked in. After an
// upgrade, a failing test shows what has changed. Code elsewhere that relies on an order of calls names its test in a
// comment.
package compat
