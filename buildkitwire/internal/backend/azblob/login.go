package azblob

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/container"
	"github.com/Azure/azure-sdk-for-go/sdk/storage/azblob/service"

	"github.com/lazylayer/lazylayer/buildkitwire/internal/backend/azure"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// logIn creates a client, without making a request. If the cache has no key, the client uses the daemon's own
// identity, from wherever the SDK finds one.
func (s settings) logIn() (*container.Client, error) {
	account, err := s.account(&service.ClientOptions{ClientOptions: azure.Options()})
	if err != nil {
		return nil, err
	}
	return account.NewContainerClient(s.container), nil
}

func (s settings) account(options *service.ClientOptions) (*service.Client, error) {
	if s.secret != "" {
		key, err := service.NewSharedKeyCredential(s.accountName, s.secret)
		if err != nil {
			return nil, errors.New("secret_access_key is not an account's key, which is in base64")
		}
		return service.NewClientWithSharedKeyCredential(s.accountURL, key, options)
	}
	own, err := azidentity.NewDefaultAzureCredential(nil)
	if err != nil {
		return nil, withoutIdentity(err)
	}
	return service.NewClient(s.accountURL, identity{own}, options)
}

// identity shortens the SDK's errors, which fill a screen.
type identity struct{ azcore.TokenCredential }

func (i identity) GetToken(ctx context.Context, options policy.TokenRequestOptions) (azcore.AccessToken, error) {
	token, err := i.TokenCredential.GetToken(ctx, options)
	if err != nil && ctx.Err() == nil {
		err = withoutIdentity(err)
	}
	return token, err
}

func withoutIdentity(cause error) error {
	const what = "the cache has no secret_access_key, and the daemon cannot log in to Azure by itself"
	return ranges.Refusal(fmt.Errorf("%s: %.500q", what, strings.Join(strings.Fields(cause.Error()), " ")))
}
