package steplist

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAnOutlineHasOnlyTheKeywordAndTheProgram(t *testing.T) {
	for instruction, want := range map[string]string{
		`RUN make`: "RUN make",
		"run \t /opt/hunter2/g++   -DKEY=hunter2":                   "RUN g++",
		`RUN set; login hunter2`:                                    "RUN set",
		`RUN TOKEN=hunter2 touch /app`:                              "RUN touch",
		`RUN A="x hunter2 y" B='x hunter2 y' C=${D}$E F= touch /a`:  "RUN touch",
		`RUN --mount=type=cache,id=hunter2 --network=none go build`: "RUN go",
		`RUN --mount=id="a hunter2 b" go build`:                     "RUN go",
		`RUN --mount=id=hunter2 [ "/bin/curl", "-u", "hunter2"]`:    "RUN curl",
		`RUN python3 <<hunter2`:                                     "RUN python3",
		`RUN <<hunter2`:                                             "RUN",
		`RUN ["TOKEN=hunter2 touch"]`:                               "RUN",
		`RUN TOKEN=hunter2`:                                         "RUN",
		`RUN TOKEN=a\ hunter2 touch`:                                "RUN",
		`RUN TOKEN="a\" hunter2 b" touch`:                           "RUN",
		`RUN TOKEN=$(echo hunter2 ) touch`:                          "RUN",
		"RUN TOKEN=`echo hunter2 ` touch":                           "RUN",
		`RUN TOKEN=${A:- hunter2 } touch`:                           "RUN",
		`RUN TOKEN="$(echo " hunter2 ")" touch`:                     "RUN",
		`RUN TOKEN="cut off at hunter2 ...`:                         "RUN",
		`RUN https://ci:hunter2@host/path`:                          "RUN",
		`ADD https://ci:hunter2@host/file?key=hunter2 /file`:        "ADD",
		`ADD git@host:hunter2.git /src`:                             "ADD",
		`FROM ci:hunter2@host/image AS build`:                       "FROM",
		`COPY <<hunter2 /note`:                                      "COPY",
		`WORKDIR /hunter2`:                                          "WORKDIR",
		``:                                                          "",
	} {
		assert.Equal(t, want, Outline(instruction), instruction)
		assert.Equal(t, want, Outline(want), "Decode outlines it again")
	}
}
