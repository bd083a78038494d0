package connect

import (
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/lazylayer/lazylayer/internal/util/pemfiles"
)

// TLS names PEM files, either individually or through Dir. If it names none, the connection is not encrypted.
type TLS struct {
	// CACert defaults to the system's certificate authorities.
	CACert, Cert, Key string
	// Dir holds ca.pem, cert.pem and key.pem, or ca.crt, tls.crt and tls.key.
	Dir string
	// ServerName defaults to the address's host.
	ServerName string
}

func (t TLS) credentials() (_ credentials.TransportCredentials, err error) {
	if t == (TLS{ServerName: t.ServerName}) {
		return insecure.NewCredentials(), nil
	}
	if t.Dir != "" {
		t, err = t.findInDir()
	}
	config := &tls.Config{}
	if err == nil && t.CACert != "" {
		config.RootCAs, err = pemfiles.Authorities(t.CACert)
	}
	if err == nil && (t.Cert != "" || t.Key != "") {
		config.Certificates, err = pemfiles.Identity(t.Cert, t.Key)
	}
	return credentials.NewTLS(config), err
}

func (t TLS) findInDir() (TLS, error) {
	if t.CACert != "" || t.Cert != "" || t.Key != "" {
		return t, errors.New("--tlsdir does not go with --tlscacert, --tlscert or --tlskey")
	}
	var missing error
	either := func(first, second string) string {
		for _, name := range []string{first, second} {
			if _, err := os.Stat(filepath.Join(t.Dir, name)); !errors.Is(err, os.ErrNotExist) {
				return filepath.Join(t.Dir, name)
			}
		}
		missing = errors.Join(missing, fmt.Errorf("--tlsdir %s has neither %s nor %s", t.Dir, first, second))
		return ""
	}
	t.CACert, t.Cert, t.Key = either("ca.pem", "ca.crt"), either("cert.pem", "tls.crt"), either("key.pem", "tls.key")
	return t, missing
}
