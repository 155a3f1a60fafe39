package buffer

import (
	"strings"
	"unsafe"
)

// zeroedBelow is the size under which clearing costs less than avoiding it.
const zeroedBelow = 1024

// Alloc returns n bytes of undefined contents that belong to no pool. The
// caller must write every byte that it lets anyone read.
func Alloc(n int) []byte {
	if n < zeroedBelow {
		return make([]byte, n)
	}
	// A Builder is the standard library's one way to memory that is neither
	// cleared nor filled. No string made here outlives the call, so none is
	// seen to change.
	var b strings.Builder
	b.Grow(n)
	b.WriteString("\x00\x00") // shorter strings may come from a shared table
	first, second := b.String(), b.String()
	if unsafe.StringData(first) != unsafe.StringData(second) {
		return make([]byte, n) // String copies, so it does not lead to the n bytes
	}
	return unsafe.Slice(unsafe.StringData(first), n)
}
