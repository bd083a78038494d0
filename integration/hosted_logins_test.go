package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/lazylayer/lazylayer/internal/harness"
)

func TestWrongCredentialsGiveOneLine(t *testing.T) {
	s := newScene(t)
	g, a := s.startGitHub(), s.startAzblob()
	withToken := func(token string) string { return "type=gha,url_v2=http://" + g.service + ",token=" + token }
	inAnHour := time.Now().Add(time.Hour)
	daemon := s.withDebugLog(harness.DaemonOptions{})
	cases := []struct {
		attributes, want string
		mayImport        bool
	}{
		{attributes: withToken(""), want: "has no token, which the client takes from ACTIONS_RUNTIME_TOKEN"},
		{attributes: withToken("ghp_s3cr3t"), want: "token cannot be used"},
		{attributes: withToken(harness.GitHubToken(time.Now().Add(-time.Minute), harness.GitHubMain)), want: "token expired"},
		{attributes: withToken(harness.GitHubToken(inAnHour, harness.GitHubMain) + "A"), want: "the job's token is refused: 401 Unauthorized"},
		{attributes: withToken(harness.GitHubToken(inAnHour, pullRequest[1])), want: "cache write denied", mayImport: true},
		{attributes: g.cache(harness.GitHubMain).to + ",timeout=soon", want: `timeout="soon" is not a duration`},
		{attributes: "type=azblob", want: "needs account_url"},
		{attributes: "type=azblob,account_url=ci.blob.core.windows.net", want: "account_url is not a URL"},
		{attributes: strings.Replace(a.Attributes(), harness.AzureKey, "d3Jvbmc=", 1), want: "403 Forbidden"},
		{attributes: strings.Replace(a.Attributes(), harness.AzureKey, "s3cr3t!", 1), want: "secret_access_key is not an account's key"},
		{attributes: "type=azblob,account_url=https://" + a.Address + "/ci", want: "the cache has no secret_access_key, and the daemon cannot log in to Azure by itself"},
	}
	// Run the builds in parallel, because after an early error buildctl waits five seconds for progress output.
	const dockerfile = "FROM scratch\nCOPY Dockerfile /"
	builds, errs := make([]harness.Build, len(cases)), make([]error, len(cases))
	var exports sync.WaitGroup
	for i, c := range cases {
		exports.Go(func() { builds[i], errs[i] = daemon.Build(dockerfile, "--export-cache", c.attributes+","+chunked) })
	}
	exports.Wait()
	for i, c := range cases {
		build, err := builds[i], errs[i]
		requireFailure(t, build, err, c.want)
		_, lastWords, _ := strings.Cut("\n"+build.Progress, "\nerror: ")
		require.Equal(t, 1, strings.Count(lastWords, "\n"), lastWords)
		require.NotContains(t, build.Progress, "s3cr3t")
		requireNoSecret(t, build.Progress)

		// As in stock, a cache that cannot be imported does not fail the build.
		imported := must(daemon.Build(dockerfile, "--import-cache", c.attributes))(t)
		require.Equal(t, !c.mayImport, strings.Contains(imported.Progress, c.want), imported.Progress)
	}
}

func TestAzblobTakesTheDaemonsIdentityAlsoAfterARestart(t *testing.T) {
	s := newScene(t)
	a := s.startAzblob()
	stamp := stampOf(t, s.buildAndStop(s.ours(), s.dockerfile(""), "--export-cache", a.Attributes()+",mode=max,prefix=app,name=main;other,"+chunked))

	// Azurite cannot check a bearer token, so a front checks it. The issuer emulates that of an Azure App Service.
	issuer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"access_token":"s3cr3t","expires_on":"%d","token_type":"Bearer"}`, time.Now().Add(time.Hour).Unix())
	}))
	t.Cleanup(issuer.Close)
	front, certificate := s.secureFrontOf(a.direct, func(w http.ResponseWriter, r *http.Request, storage http.Handler) {
		if r.Header.Get("Authorization") == "Bearer s3cr3t" {
			a.withSignedURL(r)
		}
		storage.ServeHTTP(w, r)
	})
	options := patient
	options.Env = append([]string{
		"SSL_CERT_FILE=" + certificate, "IDENTITY_ENDPOINT=" + issuer.URL, "IDENTITY_HEADER=test",
		"BUILDKIT_AZURE_STORAGE_ACCOUNT_URL=https://" + front + "/" + harness.AzureAccount, "BUILDKIT_AZURE_STORAGE_CONTAINER=" + a.Name,
	}, options.Env...)
	options.Wrapper = []string{"env", "AZURE_TOKEN_CREDENTIALS=ManagedIdentityCredential"}

	daemon := start(t, options)
	requireLazyHit(t, s.build(daemon, printStamp, "--import-cache", "type=azblob,prefix=app,name=missing;other"), stamp)
	daemon = restarted(t, daemon, options)
	build := s.build(daemon, readBig+printStamp)
	requireLazyHit(t, build, stamp)
	require.True(t, build.Printed("24000000"))
	saved := must(filepath.Glob(daemon.StateDir + "/lazylayer-v1/sources-v1/*"))(t)
	require.NotEmpty(t, saved)
	for _, path := range saved {
		require.NotContains(t, string(must(os.ReadFile(path))(t)), "s3cr3t")
	}
}
