package explain

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const stages = `ARG TAG=1
ARG UNUSED=2
FROM base:$TAG AS tools
ENV HOME=/root DIR=/old
USER builder

FROM other AS unrelated
ENV DIR=/elsewhere
SHELL ["bash", "-c"]

FROM Tools AS build
ARG TAG
ARG NAME=app
ENV DIR=/opt/$NAME \
    LEVEL=3
COPY file $DIR
RUN make
FROM $TAG
RUN test
`

func TestAStepsScopeHasOnlyTheDefinitionsThatReachIt(t *testing.T) {
	// Users save Dockerfiles in all of these ways.
	for _, text := range []string{stages, "\ufeff" + strings.ReplaceAll(stages, "\n", "\r\n"), strings.NewReplacer("ARG", "arg", "ENV", "env", "FROM", "from").Replace(stages)} {
		file := newDockerfile([]byte(text), request{})
		scopeAt := func(line int, environment ...string) (definitions []string, settings []string) {
			s := file.scopeOf(origin{file: file, line: line}.position(), environment)
			for _, d := range s.definitions {
				definitions = append(definitions, fmt.Sprint(d.name, "@", d.node.StartLine))
			}
			return definitions, slices.Sorted(maps.Keys(s.settings))
		}
		definitions, settings := scopeAt(3)
		require.Equal(t, []string{"TAG@1"}, definitions)
		require.Empty(t, settings)
		definitions, _ = scopeAt(16)
		require.Equal(t, []string{"DIR@14", "NAME@13"}, definitions)
		definitions, settings = scopeAt(17, "DIR", "HOME", "LEVEL", "NAME", "TAG")
		require.Equal(t, []string{"LEVEL@14", "DIR@14", "NAME@13", "TAG@12", "HOME@4", "TAG@1"}, definitions)
		require.Equal(t, []string{"USER"}, settings)
		definitions, _ = scopeAt(19, "DIR")
		require.Subset(t, definitions, []string{"DIR@14", "DIR@8", "DIR@4"}, "a FROM with a variable can be any stage")

		edited := newDockerfile([]byte(strings.Replace(text, "LEVEL=3", "LEVEL=4", 1)), request{})
		var same []int
		for i, hash := range edited.stored().Without {
			if hash == file.stored().Without[i] {
				same = append(same, i)
			}
		}
		require.Equal(t, []int{6}, same, "only the file without the edited instruction is the same")
	}
}
