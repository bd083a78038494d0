package main

// This file has the pipelines that push an image. Their Dockerfiles follow Docker's guides for Go and Node.

import (
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

// revision ends each final stage. It puts the build's line into the image's config.
const revision = "\nLABEL org.opencontainers.image.revision='{line}'\n"

// shipGo builds the program of the mounts workload, and copies it into a small image.
func (in *inputs) shipGo() (measure.Workload, error) {
	base, baseErr := in.goImage()
	small, smallErr := in.busyboxImage()
	if err := errors.Join(baseErr, smallErr, in.downloadModules()); err != nil {
		return measure.Workload{}, err
	}
	files, err := in.readAllOf("modules", "go.mod", "go.sum")
	checkout := func(line string) map[string]string {
		files["main.go"] = strings.Replace(goProgram, "first line", line, 1)
		return files
	}
	dockerfile := goWithProxy(base+" AS build", "modules") +
		"RUN --mount=type=bind,target=. " + goMounts + " go build -o /bin/server .{between}\n" +
		"FROM " + small + "\nCOPY --from=build /bin/server /bin/" + revision
	between := "\nRUN " + goMounts + " " + ageGoCache
	return measure.Workload{
		Name: "ship-go", Dockerfile: dockerfile, Between: between, Checkout: checkout, Flags: in.flags, Ships: true,
	}, err
}

// readAllOf returns some of the files that [inputs.once] has put in a subdirectory.
func (in *inputs) readAllOf(dir string, names ...string) (map[string]string, error) {
	files := map[string]string{}
	for _, name := range names {
		text, err := os.ReadFile(filepath.Join(in.dir, dir, name))
		if err != nil {
			return nil, err
		}
		files[name] = string(text)
	}
	return files, nil
}

// serverPackages are the dependencies of a web service, which install about 300 MB.
var serverPackages = appPackages.packages + " aws-sdk@2.1692.0 googleapis@144.0.0 typescript@5.8.2 @mui/material@5.17.1"

const npmInstall = `RUN --mount=type=bind,source=package.json,target=package.json \
    --mount=type=bind,source=package-lock.json,target=package-lock.json \
    --mount=type=bind,source=vendor,target=vendor \
    --mount=type=cache,target=/root/.npm \
    npm ci --omit=dev --install-links --ignore-scripts --no-audit --no-fund --no-update-notifier`

// unpackInstall writes the files of npmInstall without Node's own work, which is the same on every builder.
const unpackInstall = `RUN --mount=type=bind,source=vendor,target=vendor \
    curl -fsS --proxy "$HTTP_PROXY" ` + downloadsURL + "/" + serverProject + `/modules.tar | tar -xm --no-same-owner && \
    cp -r vendor/settings node_modules/`

const nodeStages = `FROM {base} AS base
WORKDIR /usr/src/app
FROM base AS deps
{install}
FROM base
ENV NODE_ENV=production
COPY package.json .
COPY --from=deps /usr/src/app/node_modules ./node_modules
COPY . .
CMD ["node", "index.js"]` + revision

// shipNode returns a Node service's pipeline. Each build changes one file: a source, or the vendored dependency.
func shipNode(name, install, changed string) func(*inputs) (measure.Workload, error) {
	return func(in *inputs) (measure.Workload, error) {
		base, baseErr := in.nodeImage()
		files, err := in.nodeProject(serverProject, serverPackages)
		w := measure.Workload{Name: name, Flags: in.flags, Ships: true}
		w.Dockerfile = strings.NewReplacer("{base}", base, "{install}", install).Replace(nodeStages)
		w.Checkout = func(line string) map[string]string { return withFile(files, changed, printing(line)) }
		if changed == serverSource {
			w.UnchangedRuns = 1
		}
		return w, errors.Join(baseErr, err)
	}
}

const (
	serverProject    = "server-packages"
	serverSource     = "index.js"
	vendoredSource   = "vendor/settings/index.js"
	vendoredManifest = "vendor/settings/package.json"
)

func printing(line string) string { return fmt.Sprintf("console.log(%q)\n", line) }

// nodeProject returns the files of a project with the given dependencies, and one that is vendored.
func (in *inputs) nodeProject(name, packages string) (map[string]string, error) {
	if err := in.once(name, func(dir string) error { return lockPackages(dir, packages) }); err != nil {
		return nil, err
	}
	files, err := in.readAllOf(name, "package.json", "package-lock.json", vendoredManifest)
	if err == nil {
		files[serverSource], files[vendoredSource] = `require("settings")`, ""
	}
	return files, err
}

// lockPackages leaves a lock file that takes each package from npm's cache in dir, through downloadsURL.
func lockPackages(dir, packages string) error {
	log.Print("downloading the npm packages")
	const script = `mkdir -p vendor/settings; echo '{"name": "settings", "version": "1.0.0"}' > %s
npm install --prefix . --before %s --cache cache --install-links --ignore-scripts --no-audit --no-fund ./vendor/settings %s
rm -r node_modules/settings; tar -cf modules.tar node_modules; rm -r node_modules`
	download := exec.Command("sh", "-ec", fmt.Sprintf(script, vendoredManifest, packagesBefore, packages))
	download.Dir = dir
	if _, err := harness.Output(download); err != nil {
		return err
	}
	var lock struct {
		LockfileVersion int                                   `json:"lockfileVersion"`
		Packages        map[string]map[string]json.RawMessage `json:"packages"`
	}
	path := filepath.Join(dir, "package-lock.json")
	text, err := os.ReadFile(path)
	if err := errors.Join(err, json.Unmarshal(text, &lock)); err != nil {
		return err
	}
	for _, entry := range lock.Packages {
		if algorithm, sum, ok := strings.Cut(strings.Trim(string(entry["integrity"]), `"`), "-"); ok {
			decoded, err := base64.StdEncoding.DecodeString(sum)
			if err != nil {
				return err
			}
			name := hex.EncodeToString(decoded)
			entry["resolved"] = fmt.Appendf(nil, `"%s/%s/cache/_cacache/content-v2/%s/%s/%s/%s"`,
				downloadsURL, filepath.Base(dir), algorithm, name[:2], name[2:4], name[4:])
		}
	}
	lock.Packages["node_modules/settings"]["resolved"] = []byte(`"file:vendor/settings"`)
	text, err = json.Marshal(lock)
	return errors.Join(err, os.WriteFile(path, text, 0o644))
}

// wildcards copies a few files at a time out of a large stage that is a hit.
func (in *inputs) wildcards() (measure.Workload, error) {
	base, baseErr := in.busyboxImage()
	steps := "FROM {base}\nRUN echo '{line}'\n"
	for i := range 30 {
		steps += fmt.Sprintf("COPY --from=deps /app/node_modules/%c*/%s /out/%d/\n", 'a'+i/2, []string{"*.json", "*.md"}[i%2], i)
	}
	w, err := in.onPackages("wildcards", appPackages, base, steps)
	return w, errors.Join(baseErr, err)
}
