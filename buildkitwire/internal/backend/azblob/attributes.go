// Package azblob is the cache backend type=azblob: a container in Azure's storage.
package azblob

import (
	"errors"
	"net/url"
	"os"
	"path"
	"strings"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/azure"
)

// settings are a cache's attributes, parsed in the same way as in stock.
type settings struct {
	accountURL, accountName, container string
	secret                             string
	blobsDir                           string
	manifests                          []string // the manifests' object keys
}

func parseAttributes(attrs map[string]string) (s settings, err error) {
	// The environment variables are read from the daemon's environment, as in stock.
	attribute := func(key, variable, fallback string) string {
		if value, ok := attrs[key]; ok {
			return value
		} else if value, ok := os.LookupEnv("BUILDKIT_AZURE_STORAGE_" + variable); ok && variable != "" {
			return value
		}
		return fallback
	}
	s.accountURL = attribute("account_url", "ACCOUNT_URL", "")
	if s.accountURL == "" {
		return s, errors.New("an azblob cache needs account_url, or BUILDKIT_AZURE_STORAGE_ACCOUNT_URL for the daemon")
	}
	account, err := url.Parse(s.accountURL)
	if err != nil || !azure.IsURL(s.accountURL) {
		// Do not quote the URL, because it may hold a secret.
		return s, errors.New("account_url is not a URL such as https://ACCOUNT.blob.core.windows.net")
	}
	firstLabel, _, _ := strings.Cut(account.Hostname(), ".")
	s.accountName = attribute("account_name", "ACCOUNT_NAME", firstLabel)
	if s.accountName == "" {
		return s, errors.New("account_name is empty")
	}
	s.container, s.secret = attribute("container", "CONTAINER", "buildkit-cache"), attrs["secret_access_key"]
	prefix := attribute("prefix", "PREFIX", "")
	s.blobsDir = path.Join(prefix, attribute("blobs_prefix", "", "blobs"))
	for name := range strings.SplitSeq(attribute("name", "", "buildkit"), ";") {
		s.manifests = append(s.manifests, path.Join(prefix, attribute("manifests_prefix", "", "manifests"), name))
	}
	return s, nil
}

// saved returns the attributes needed to find the cache's blobs after a restart, or nil if that would need a secret.
func (s settings) saved() map[string]string {
	if s.secret != "" || strings.ContainsAny(s.accountURL, "?@") {
		return nil
	}
	return map[string]string{"account_url": s.accountURL, "container": s.container, "blobs_prefix": s.blobsDir}
}

// HasSaved reports whether saved attributes belong to this backend rather than to s3.
func HasSaved(saved map[string]string) bool { return saved["account_url"] != "" }

func restored(saved map[string]string) settings {
	return settings{accountURL: saved["account_url"], container: saved["container"], blobsDir: saved["blobs_prefix"]}
}
