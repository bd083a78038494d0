package harness

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/sas"
)

// AzureAccount and AzureKey are the name and key of Azurite's only account.
const (
	AzureAccount = "ci"
	AzureKey     = "czNjcjN0LW9mLXRoZS1hY2NvdW50"
)

// Azurite is Microsoft's Azure Storage emulator, listening on loopback.
type Azurite struct {
	*Process
	Address string
	key     *container.SharedKeyCredential
}

// StartAzurite starts the emulator, which keeps its data in dir.
func (h *Host) StartAzurite(dir string) (*Azurite, error) {
	node, nodeErr := h.Tool("node")
	script, scriptErr := h.NodeTool("azurite-blob")
	address, addressErr := FreeAddress()
	key, keyErr := container.NewSharedKeyCredential(AzureAccount, AzureKey)
	if err := errors.Join(nodeErr, scriptErr, addressErr, keyErr); err != nil {
		return nil, err
	}
	ip, port, _ := net.SplitHostPort(address)
	command := exec.Command(node, script, "--blobHost", ip, "--blobPort", port, "--blobKeepAliveTimeout", "600", "--location", dir, "--silent", "--disableTelemetry")
	command.Dir, command.Env = dir, []string{"HOME=" + dir, "AZURITE_ACCOUNTS=" + AzureAccount + ":" + AzureKey}
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	process, err := StartProcess(command, func(p *Process) bool { return strings.Contains(p.Log(), "successfully listens") })
	if err != nil {
		return nil, fmt.Errorf("starting Azurite: %w", err)
	}
	return &Azurite{process, address, key}, nil
}

// AzureContainer is a blob container and the address used to reach it. It implements [GitHubStorage].
type AzureContainer struct {
	// Client connects directly to Azurite, even if Address is changed.
	*container.Client
	Name, Address string
	key           *container.SharedKeyCredential
}

// NewContainer returns a container with a random name. It does not create the container in Azurite.
func (a *Azurite) NewContainer() (AzureContainer, error) {
	name := strings.ToLower(rand.Text())
	client, err := container.NewClientWithSharedKeyCredential("http://"+a.Address+"/"+AzureAccount+"/"+name, a.key, nil)
	return AzureContainer{client, name, a.Address, a.key}, err
}

// Attributes returns the attributes that select the container as a type=azblob cache.
func (c AzureContainer) Attributes() string {
	return fmt.Sprintf("type=azblob,account_url=http://%s/%s,account_name=%[2]s,container=%s,secret_access_key=%s", c.Address, AzureAccount, c.Name, AzureKey)
}

// SignedURL implements GitHubStorage.
func (c AzureContainer) SignedURL(blob string, mayWrite bool, expiry time.Time) (string, error) {
	permissions := sas.BlobPermissions{Read: !mayWrite, Create: mayWrite, Write: mayWrite}
	query, err := sas.BlobSignatureValues{ContainerName: c.Name, BlobName: blob, Permissions: permissions.String(), ExpiryTime: expiry.UTC()}.SignWithSharedKey(c.key)
	return fmt.Sprintf("http://%s/%s/%s/%s?%s", c.Address, AzureAccount, c.Name, blob, query.Encode()), err
}

// Size implements GitHubStorage.
func (c AzureContainer) Size(blob string) (int64, error) {
	properties, err := c.NewBlobClient(blob).GetProperties(context.Background(), nil)
	if err != nil {
		return 0, err
	}
	return *properties.ContentLength, nil
}

// Remove implements GitHubStorage.
func (c AzureContainer) Remove(blob string) error {
	_, err := c.NewBlobClient(blob).Delete(context.Background(), nil)
	return err
}

// Sizes returns the size of each blob in the container, by name.
func (c AzureContainer) Sizes() (map[string]int64, error) {
	sizes := map[string]int64{}
	for pages := c.NewListBlobsFlatPager(nil); pages.More(); {
		page, err := pages.NextPage(context.Background())
		if err != nil {
			return nil, err
		}
		for _, blob := range page.Segment.BlobItems {
			sizes[*blob.Name] = *blob.Properties.ContentLength
		}
	}
	return sizes, nil
}
