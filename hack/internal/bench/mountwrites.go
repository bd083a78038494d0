package main

import (
	"errors"
	"os/exec"
	"path/filepath"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

var reinstalledPackages = packageSet{
	"reinstalled-packages", fivePackages.packages + " @heroicons/react@2.2.0 eslint@8.57.1 express@4.21.2 moment@2.30.1", 20_000,
}

// reinstallStep does to the files what npm ci does, without Node's own work, which would hide the filesystem's.
const reinstallStep = `
WORKDIR /app
RUN --mount=type=cache,target=/root/.npm --mount=type=cache,target=/app/node_modules set -eo pipefail; \
    test -e /root/.npm/modules.tar.gz || \
    http_proxy=$HTTP_PROXY wget -q -P /root/.npm ` + downloadsURL + `/reinstalled-packages/modules.tar.gz; \
    find node_modules -mindepth 1 -maxdepth 1 -exec rm -r {} +; \
    echo "answer $(tar -xzvom -f /root/.npm/modules.tar.gz | wc -l)"; echo '{line}'
`

// mountWrites deletes a node_modules in a cache mount, and unpacks it again from a download in another.
func (in *inputs) mountWrites() (measure.Workload, error) {
	base, err := in.busyboxImage()
	w := measure.Workload{Name: "mount-writes", Dockerfile: "FROM " + base + reinstallStep, Flags: in.flags, Answers: true}
	return w, errors.Join(err, in.once(reinstalledPackages.name, func(dir string) error {
		if err := reinstalledPackages.download(dir); err != nil {
			return err
		}
		_, err := harness.Output(exec.Command("gzip", "--force", filepath.Join(dir, "modules.tar")))
		return err
	}))
}

const manyFilesStep = `
RUN --mount=type=cache,target=/root/.npm set -e; cd /root/.npm; \
    test -e 1 || for d in $(seq 200); do mkdir $d; for f in $(seq 1000); do echo $d $f > $d/$f; done; done; \
    echo "answer $(find . -type f ! -name last | wc -l)"; echo '{line}' | tee last
`

// mountFiles lists a cache mount of 200,000 small files, and changes one.
func (in *inputs) mountFiles() (measure.Workload, error) {
	base, err := in.busyboxImage()
	return measure.Workload{Name: "mount-files", Dockerfile: "FROM " + base + manyFilesStep, Flags: in.flags, Answers: true}, err
}
