package main

import (
	"errors"
	"log"
	"os"
	"os/exec"
	"path/filepath"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

const packageJSON = `{"name": "app", "private": true, "dependencies": {
  "@ant-design/icons": "5.6.1", "@babel/core": "7.26.10", "@babel/preset-env": "7.26.9",
  "@emotion/react": "11.14.0", "@emotion/styled": "11.14.0", "@heroicons/react": "2.2.0",
  "@mui/icons-material": "5.17.1", "@mui/material": "5.17.1", "core-js": "3.41.0", "date-fns": "3.6.0",
  "eslint": "8.57.1", "express": "4.21.2", "jest": "29.7.0", "lodash": "4.17.21", "mdi-material-ui": "7.9.4",
  "ramda": "0.30.1", "react": "18.3.1", "react-dom": "18.3.1", "rxjs": "7.8.2", "webpack": "5.98.0"
}}`

// packagesBefore pins the versions of npm dependencies to those published before this date.
const packagesBefore = "2025-06-01"

const nodeSteps = `
WORKDIR /app
RUN curl -fsS --proxy "$HTTP_PROXY" ` + downloadsURL + `/npm/packages.tar | tar -x --no-same-owner && \
    npm ci --offline --cache cache --ignore-scripts --no-audit --no-fund && rm -r cache
RUN cat > load.js <<'EOF'
const packages = Object.keys(require("./package.json").dependencies).filter(name => name != "@heroicons/react");
const parts = ["16/solid", "20/solid", "24/solid", "24/outline"].map(set => "@heroicons/react/" + set);
for (const name of [...packages, ...parts, "date-fns/locale", "date-fns/fp"]) require(name);
const loaded = Object.keys(require.cache).length;
if (loaded < 25000) throw new Error("only " + loaded + " files were loaded");
console.log("answer " + loaded + "\n" + process.argv[2]);
EOF
RUN node load.js '{line}'
`

func (in *inputs) nodeImage() (string, error) {
	return in.image("node", ocispec.ImageConfig{Env: []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}},
		func(dir string) ([][]byte, error) { return debianLayers(len(packageLayers), dir) })
}

// smallFiles has Node load a web application's dependencies.
func (in *inputs) smallFiles() (measure.Workload, error) {
	base, err := in.nodeImage()
	return measure.Workload{Name: "small-files", Dockerfile: "FROM " + base + nodeSteps, Flags: in.flags, UnchangedRuns: 2, Answers: true},
		errors.Join(err, in.once("npm", downloadPackages))
}

// downloadPackages writes a tar with everything that npm needs to install the packages offline.
func downloadPackages(dir string) error {
	log.Print("downloading the npm packages")
	if err := os.WriteFile(filepath.Join(dir, "package.json"), []byte(packageJSON), 0o644); err != nil {
		return err
	}
	download := exec.Command("sh", "-ec", "npm install --before "+packagesBefore+" --omit-lockfile-registry-resolved=false --cache cache --ignore-scripts --no-audit --no-fund\n"+
		"tar -cf packages.tar package.json package-lock.json cache/_cacache\nrm -r cache node_modules")
	download.Dir = dir
	_, err := harness.Output(download)
	return err
}
