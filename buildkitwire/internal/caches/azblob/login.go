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

	"github.com/lazylayer/lazylayer/buildkitwire/internal/caches/azure"
	"github.com/lazylayer/lazylayer/internal/ranges"
)

// logIn creates a client, without making a request. If the cache has no key, the client uses the daemon's own
// identity, from wherever the SDK finds one.
func (s settings) logIn() (*container.Client, error) {
	var account *service.Client
	options := &service.ClientOptions{ClientOptions: azure.Options()}
	if s.secret != "" {
		key, err := service.NewSharedKeyCredential(s.accountName, s.secret)
		if err != nil {
			return nil, errors.New("secret_access_key is not an account's key, which is in base64")
		}
		if account, err = service.NewClientWithSharedKeyCredential(s.accountURL, key, options); err != nil {
			return nil, err
		}
	} else {
		own, err := azidentity.NewDefaultAzureCredential(nil)
		if err != nil {
			return nil, withoutIdentity(err)
		}
		if account, err = service.NewClient(s.accountURL, identity{own}, options); err != nil {
			return nil, err
		}
	}
	return account.NewContainerClient(s.container), nil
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
	return ranges.Refusal(fmt.Errorf("the cache has no secret_access_key, and the daemon cannot log in to Azure by itself: %.500q",
		strings.Join(strings.Fields(cause.Error()), " ")))
}
