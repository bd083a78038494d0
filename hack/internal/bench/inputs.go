package main

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/lazylayer/lazylayer/hack/internal/measure"
)

// downloadsURL is where builds find the inputs' directory. The server's port changes from run to run, so builds reach
// the server as an HTTP proxy, because BuildKit keeps the proxy argument out of cache keys.
const downloadsURL = "http://downloads.invalid"

// inputs creates the images and files that workloads need, and keeps them between runs.
type inputs struct {
	lab    *measure.Lab
	dir    string
	goBase string // empty to use the stand-in image
	server *httptest.Server
	flags  []string // let a build reach downloadsURL over the link
}

func newInputs(lab *measure.Lab, dir, goBase string) (*inputs, error) {
	server := httptest.NewServer(http.FileServer(http.Dir(dir)))
	proxy, err := lab.Link.Relay(server.Listener.Addr().String())
	if err != nil {
		server.Close()
		return nil, err
	}
	return &inputs{lab, dir, goBase, server, []string{"--opt", "build-arg:HTTP_PROXY=http://" + proxy}}, nil
}

// once fills a subdirectory, unless an earlier run has already done so.
func (in *inputs) once(name string, fill func(dir string) error) error {
	dir := filepath.Join(in.dir, name)
	done := filepath.Join(dir, "done")
	if _, err := os.Stat(done); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	if err := fill(dir); err != nil {
		return err
	}
	return os.WriteFile(done, nil, 0o644)
}

// image returns the reference of an image, which it pushes if the registry lacks it.
func (in *inputs) image(name string, settings ocispec.ImageConfig, layers func(dir string) ([][]byte, error)) (string, error) {
	_, err := in.lab.Registry.Manifest(name, "latest")
	if err != nil {
		var tars [][]byte
		if tars, err = layers(filepath.Join(in.dir, "base")); err == nil {
			err = in.lab.Registry.PushImage(name, settings, tars...)
		}
	}
	return in.lab.Address + "/" + name, err
}

func (in *inputs) goImage() (string, error) {
	if in.goBase != "" {
		return in.goBase, nil
	}
	return in.image("golang", measure.GoSettings, goLayers)
}
