package fault

import "errors"

// ErrLockLost is documented by the root package.
var ErrLockLost = errors.New("the record's lock is lost")
