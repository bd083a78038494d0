package compat_test

import (
	"testing"

	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/util/progress"
	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/compat"
)

// A client drops a line whose entry it has not yet seen.
func TestAnEntryComesBeforeItsLinesEvenIfTheReaderIsSlow(t *testing.T) {
	reader, ctx, finish := progress.NewContext(t.Context())
	defer finish(nil)
	entry := compat.BeginEntry(ctx, "an entry")
	require.NoError(t, progress.OneOff(entry.Context(ctx), "a line")(nil))
	entry.End()

	messages, err := reader.Read(ctx)
	require.NoError(t, err)
	var seen []string
	for _, message := range messages {
		switch vertex, isEntry := message.Sys.(client.Vertex); {
		case !isEntry:
			seen = append(seen, message.ID)
		case vertex.Completed == nil:
			seen = append(seen, "start of "+vertex.Name)
		default:
			seen = append(seen, "end of "+vertex.Name)
		}
	}
	require.Equal(t, []string{"start of an entry", "a line", "end of an entry"}, seen)
}
