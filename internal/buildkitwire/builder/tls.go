package builder

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

// TLS names PEM files, either one by one or by Dir. With none, the connection is plain.
type TLS struct {
	// CACert is the system's authorities if it is empty.
	CACert, Cert, Key string
	// Dir holds ca.pem, cert.pem and key.pem, or ca.crt, tls.crt and tls.key.
	Dir string
	// ServerName is the address's host if it is empty.
	ServerName string
}

func (t TLS) credentials() (_ credentials.TransportCredentials, err error) {
	if t == (TLS{ServerName: t.ServerName}) {
		return insecure.NewCredentials(), nil
	}
	if t.Dir != "" {
		if t, err = t.findInDir(); err != nil {
			return nil, err
		}
	}
	config := &tls.Config{}
	if t.CACert != "" {
		authority, err := readPEM("tlscacert", t.CACert)
		if err != nil {
			return nil, err
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(authority) {
			return nil, fmt.Errorf("--tlscacert %s holds no PEM certificate", t.CACert)
		}
	}
	if t.Cert != "" || t.Key != "" {
		pair, err := t.loadPair()
		if err != nil {
			return nil, err
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return credentials.NewTLS(config), nil
}

func (t TLS) loadPair() (tls.Certificate, error) {
	if t.Cert == "" || t.Key == "" {
		return tls.Certificate{}, errors.New("--tlscert and --tlskey go together")
	}
	certificate, certificateErr := readPEM("tlscert", t.Cert)
	key, keyErr := readPEM("tlskey", t.Key)
	if err := errors.Join(certificateErr, keyErr); err != nil {
		return tls.Certificate{}, err
	}
	pair, err := tls.X509KeyPair(certificate, key)
	if err != nil {
		return pair, fmt.Errorf("--tlscert %s with --tlskey %s: %w", t.Cert, t.Key, err)
	}
	return pair, nil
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

func readPEM(flag, path string) ([]byte, error) {
	text, err := os.ReadFile(path)
	if failure, ok := errors.AsType[*os.PathError](err); ok && strings.Contains(path, "-----BEGIN") {
		return nil, fmt.Errorf("--%s takes a file's path, not its contents: %w", flag, failure.Err) // which may be a key
	} else if err != nil {
		return nil, fmt.Errorf("--%s: %w", flag, err)
	}
	return bytes.TrimPrefix(text, []byte("\ufeff")), nil
}
