// Package overlayfs names the extended attributes that overlayfs keeps for itself.
package overlayfs

const (
	// UserPrefix starts their names in a user namespace.
	UserPrefix = "user.overlay."
	// TrustedPrefix starts their names outside one.
	TrustedPrefix = "trusted.overlay."
	// Escape follows the prefix in an attribute that overlayfs passes on without acting on it, since Linux 6.7.
	Escape = "overlay."
)

// Prefix returns UserPrefix or TrustedPrefix.
func Prefix(inUserNamespace bool) string {
	if inUserNamespace {
		return UserPrefix
	}
	return TrustedPrefix
}
