package harness

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/golang-jwt/jwt/v5"
)

// GitHubScope is a branch and a job's permissions for that branch's cache entries.
type GitHubScope struct {
	Scope      string
	Permission int
}

// GitHubRead and GitHubWrite are the bits of GitHubScope.Permission.
const (
	GitHubRead = 1 << iota
	GitHubWrite
)

// GitHubMain is the scope of a job on the default branch.
var GitHubMain = GitHubScope{"refs/heads/main", GitHubRead | GitHubWrite}

var gitHubKey = []byte("the key of the stand-in")

type gitHubClaims struct {
	jwt.RegisteredClaims
	Scopes string `json:"ac"`
}

// GitHubToken returns a job's token, which a [GitHubCache] accepts until expiry.
func GitHubToken(expiry time.Time, scopes ...GitHubScope) string {
	listed, _ := json.Marshal(scopes) // neither marshalling nor signing can fail
	claims := gitHubClaims{jwt.RegisteredClaims{NotBefore: jwt.NewNumericDate(time.Unix(1, 0)), ExpiresAt: jwt.NewNumericDate(expiry)}, string(listed)}
	token, _ := jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString(gitHubKey)
	return token
}

// GitHubAttributes returns the attributes that select the service at address as a type=gha cache.
func GitHubAttributes(address string, scopes ...GitHubScope) string {
	return fmt.Sprintf("type=gha,url_v2=http://%s,token=%s", address, GitHubToken(time.Now().Add(time.Hour), scopes...))
}

func scopesOf(token string) (scopes []GitHubScope, _ error) {
	var claims gitHubClaims
	if _, err := jwt.ParseWithClaims(token, &claims, func(*jwt.Token) (any, error) { return gitHubKey, nil }); err != nil {
		return nil, err
	}
	err := json.Unmarshal([]byte(claims.Scopes), &scopes)
	return scopes, err
}
