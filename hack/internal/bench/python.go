package main

// This file has a Python pipeline, with the two stages of uv's guide.

import (
	"archive/zip"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
	"github.com/lazylayer/lazylayer/internal/harness"
)

const pythonStages = `FROM {uv} AS builder
ENV UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy UV_PYTHON_DOWNLOADS=0
WORKDIR /app
RUN --mount=type=cache,target=/root/.cache/uv \
    --mount=type=bind,source=uv.lock,target=uv.lock \
    --mount=type=bind,source=pyproject.toml,target=pyproject.toml \
    uv sync --locked --no-install-project --no-dev
COPY . /app
RUN --mount=type=cache,target=/root/.cache/uv uv sync --locked --no-dev
FROM {python}
COPY --from=builder --chown=1000:1000 /app /app
ENV PATH="/app/.venv/bin:$PATH"
CMD ["python", "-m", "app"]` + revision

const pyproject = `[project]
name = "app"
version = "1.0.0"
requires-python = "==3.11.*"
dependencies = ["numpy", "scipy", "pandas"]

[build-system]
requires = ["uv_build>=0.12,<0.13"]
build-backend = "uv_build"

[tool.uv]
environments = ["sys_platform == 'linux'"]

[[tool.uv.index]]
url = "` + downloadsURL + `/python/wheels/"
format = "flat"
default = true
`

// condaPackages supplies uv, and the contents of the wheels.
var condaPackages = []string{"python=3.11", "uv=0.12.21", "numpy=2.4.6", "scipy=1.17.1", "pandas=3.0.6"}

// shipPython edits a source of a project that depends on numpy, scipy and pandas.
func (in *inputs) shipPython() (measure.Workload, error) {
	if err := in.once("python", in.lockPythonProject); err != nil {
		return measure.Workload{}, err
	}
	settings := ocispec.ImageConfig{Env: []string{"PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}}
	python, pythonErr := in.image("python", settings, pythonLayers)
	uv, uvErr := in.image("uv", settings, func(dir string) ([][]byte, error) {
		layers, layersErr := pythonLayers(dir)
		program, err := os.ReadFile(filepath.Join(in.dir, "python/env/bin/uv"))
		return append(layers, harness.Tar(harness.File("usr/bin/uv", 0o755, program))), errors.Join(layersErr, err)
	})
	files, err := in.readAllOf("python", "pyproject.toml", "uv.lock")
	checkout := func(line string) map[string]string {
		files["src/app/__init__.py"] = fmt.Sprintf("print(%q)\n", line)
		return files
	}
	dockerfile := strings.NewReplacer("{uv}", uv, "{python}", python).Replace(pythonStages)
	w := measure.Workload{Name: "ship-python", Dockerfile: dockerfile, Checkout: checkout, Flags: in.flags, UnchangedRuns: 1, Ships: true}
	return w, errors.Join(pythonErr, uvErr, err)
}

// pythonLayers imitates python:slim, with Debian's interpreter.
func pythonLayers(dir string) ([][]byte, error) {
	layers, packagesErr := debianLayers(1, dir)
	interpreter, err := cachedLayer(filepath.Join(dir, "python.tar"), 1, []string{"python3"})
	return append(layers, interpreter), errors.Join(packagesErr, err)
}

// lockPythonProject packs conda-forge's builds as wheels, and writes a project whose lock file names them.
func (in *inputs) lockPythonProject(dir string) error {
	log.Print("downloading the Python packages")
	env, wheels := filepath.Join(dir, "env"), filepath.Join(dir, "wheels")
	create := append([]string{"create", "-y", "-q", "-p", env, "--override-channels", "-c", "conda-forge"}, condaPackages...)
	if _, err := harness.Output(exec.Command("micromamba", create...)); err != nil {
		return err
	}
	err := errors.Join(os.MkdirAll(wheels, 0o755), os.WriteFile(filepath.Join(dir, "pyproject.toml"), []byte(pyproject), 0o644))
	for _, name := range []string{"numpy", "scipy", "pandas", "python_dateutil", "six"} {
		err = errors.Join(err, writeWheel(env, name, wheels))
	}
	if err != nil {
		return err
	}
	lock := exec.Command(filepath.Join(env, "bin/uv"), "lock", "--no-cache", "--python", filepath.Join(env, "bin/python"))
	lock.Dir, lock.Env = dir, []string{"HTTP_PROXY=" + in.server.URL}
	_, err = harness.Output(lock)
	return err
}

// writeWheel packs an installed distribution. As in their makers' wheels, numpy and scipy each get a copy of OpenBLAS.
func writeWheel(env, name, wheels string) error {
	packages := filepath.Join(env, "lib/python3.11/site-packages")
	found, _ := filepath.Glob(filepath.Join(packages, name+"-*.dist-info"))
	if len(found) != 1 {
		return fmt.Errorf("%s is not installed once", name)
	}
	record, err := os.ReadFile(filepath.Join(found[0], "RECORD"))
	if err != nil {
		return err
	}
	sources := map[string]string{}
	for line := range strings.Lines(string(record)) {
		if file, _, _ := strings.Cut(line, ","); filepath.IsLocal(file) && !strings.HasSuffix(file, ".pyc") {
			sources[file] = filepath.Join(packages, file)
		}
	}
	if name == "numpy" || name == "scipy" {
		sources[name+".libs/libopenblas.so.0"] = filepath.Join(env, "lib/libopenblas.so.0")
	}
	wheel, err := os.Create(filepath.Join(wheels, strings.TrimSuffix(filepath.Base(found[0]), ".dist-info")+"-py3-none-any.whl"))
	if err != nil {
		return err
	}
	archive := zip.NewWriter(wheel)
	for file, source := range sources {
		text, err := os.ReadFile(source)
		if errors.Is(err, os.ErrNotExist) || strings.HasSuffix(file, "/direct_url.json") { // both are left by conda's build
			continue
		}
		entry, createErr := archive.Create(file)
		if err := errors.Join(err, createErr); err != nil {
			return errors.Join(err, wheel.Close())
		}
		_, _ = entry.Write(text) // Close reports the error
	}
	return errors.Join(archive.Close(), wheel.Close())
}
