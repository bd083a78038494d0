package harness

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// Registry is Debian's docker-registry on loopback.
type Registry struct {
	*Process
	Address string
	dir     string
}

const registryConfig = `version: 0.1
log: {level: error, accesslog: {disabled: true}}
storage: {filesystem: {rootdirectory: %q}, maintenance: {uploadpurging: {enabled: false}}}
http: {addr: %q, secret: loopback, relativeurls: true}
`

// StartRegistry starts a registry that stores its repositories in dir. Variables in env override its configuration.
func StartRegistry(dir string, env ...string) (*Registry, error) {
	address, err := FreeAddress()
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	config := filepath.Join(dir, "config.yml")
	if err := os.WriteFile(config, fmt.Appendf(nil, registryConfig, dir, address), 0o644); err != nil {
		return nil, err
	}
	r := &Registry{Address: address, dir: dir}
	command := exec.Command("docker-registry", "serve", config)
	command.Env = env
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	r.Process, err = StartProcess(command, func(*Process) bool {
		connection, err := net.Dial("tcp", address)
		return err == nil && connection.Close() == nil
	})
	if err != nil {
		return nil, fmt.Errorf("starting the registry: %w", err)
	}
	return r, nil
}

// BlobPath returns the file in which the registry stores a blob, so that a test can read or corrupt the blob.
func (r *Registry) BlobPath(blob digest.Digest) string {
	return filepath.Join(r.dir, "docker/registry/v2/blobs/sha256", blob.Encoded()[:2], blob.Encoded(), "data")
}

// CollectGarbage deletes untagged manifests, and the blobs that no other manifest refers to.
func (r *Registry) CollectGarbage() error {
	_, err := Output(exec.Command("docker-registry", "garbage-collect", "--delete-untagged", filepath.Join(r.dir, "config.yml")))
	return err
}

// Manifest is an image manifest or an index.
type Manifest struct {
	ocispec.Manifest
	Manifests []ocispec.Descriptor `json:"manifests,omitempty"`
}

// Manifest fetches a manifest by tag or digest.
func (r *Registry) Manifest(repository, tag string) (manifest Manifest, err error) {
	text, _, err := r.request(http.MethodGet, "/v2/"+repository+"/manifests/"+tag, "", nil)
	if err != nil {
		return manifest, err
	}
	err = json.Unmarshal(text, &manifest)
	return manifest, err
}

// PutManifest stores an image manifest under a tag.
func (r *Registry) PutManifest(repository, tag string, manifest ocispec.Manifest) error {
	text, err := json.Marshal(manifest)
	if err == nil {
		_, _, err = r.request(http.MethodPut, "/v2/"+repository+"/manifests/"+tag, manifest.MediaType, text)
	}
	return err
}

// PutBlob stores a blob.
func (r *Registry) PutBlob(repository, mediaType string, blob []byte) (ocispec.Descriptor, error) {
	desc := ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(blob), Size: int64(len(blob))}
	_, header, err := r.request(http.MethodPost, "/v2/"+repository+"/blobs/uploads/", "", nil)
	if err == nil {
		location := header.Get("Location") + "&digest=" + url.QueryEscape(desc.Digest.String())
		_, _, err = r.request(http.MethodPut, location, "application/octet-stream", blob)
	}
	return desc, err
}

func (r *Registry) request(method, path, contentType string, body []byte) ([]byte, http.Header, error) {
	request, err := http.NewRequest(method, "http://"+r.Address+path, bytes.NewReader(body))
	if err != nil {
		return nil, nil, err
	}
	request.Header.Set("Content-Type", contentType)
	request.Header["Accept"] = []string{ocispec.MediaTypeImageManifest, ocispec.MediaTypeImageIndex, images.MediaTypeDockerSchema2Manifest}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, nil, err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode >= http.StatusMultipleChoices {
		err = fmt.Errorf("%s %s: %s: %s", method, path, response.Status, text)
	}
	return text, response.Header, err
}
