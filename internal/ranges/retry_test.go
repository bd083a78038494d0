package ranges

import (
	"context"
	"io"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// This test uses synctest's fake clock, so the times are exact and the test does not really wait.
func TestRetry(t *testing.T) {
	throttled := Delayed(Status(http.StatusTooManyRequests), time.Minute)
	failing := func(err error) Attempt { return func(context.Context, func()) error { return err } }
	for name, c := range map[string]struct {
		attempt     Attempt
		want        string
		least, most time.Duration
	}{
		"a refusal":            {failing(Status(http.StatusForbidden)), "403 Forbidden", 0, 0},
		"a badAnswer answer":   {failing(badAnswer{Status(http.StatusForbidden)}), "403 Forbidden", 1, time.Second},
		"a fault that passes":  {failing(io.ErrUnexpectedEOF), "giving up after", 110 * time.Second, 2 * time.Minute},
		"throttling":           {failing(throttled), "429 Too Many Requests", 10 * time.Minute, 10 * time.Minute},
		"a pause that is long": {failing(Delayed(Status(http.StatusServiceUnavailable), time.Hour)), "503", 0, 0},
		"stallError": {func(ctx context.Context, _ func()) error {
			<-ctx.Done()
			return ctx.Err()
		}, "no data for 1m0s", 2 * time.Minute, 5 * time.Minute},
		"a slow transfer": {func(ctx context.Context, moved func()) error {
			for range 60 {
				time.Sleep(time.Minute - time.Second)
				moved()
			}
			return ctx.Err()
		}, "", 59 * time.Minute, 59 * time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				start := time.Now()
				err := Retry{Patience: DefaultPatience, Throttled: 10 * time.Minute}.Do(t.Context(), c.attempt)
				if require.WithinRange(t, time.Now(), start.Add(c.least), start.Add(c.most)); c.want == "" {
					require.NoError(t, err)
				} else {
					require.ErrorContains(t, err, c.want)
				}
			})
		})
	}
}
