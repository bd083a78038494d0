package ranges

import "regexp"

var urlWithQuery = regexp.MustCompile(`(https?://[^\s"?]*)\?[^\s"]*[^\s":]`)

// WithoutQueries removes the query from each URL in a text, because that is where a signed URL has its signature.
func WithoutQueries(text string) string { return urlWithQuery.ReplaceAllString(text, "$1") }

// HideQueries applies [WithoutQueries] to the text of an error from containerd's pusher, which quotes an upload's URL.
func HideQueries(err error) error { return hiddenQueries{err} }

type hiddenQueries struct{ error }

func (e hiddenQueries) Error() string { return WithoutQueries(e.error.Error()) }

func (e hiddenQueries) Unwrap() error { return e.error }
