//go:build race

package buffer

// Checked reports whether released buffers are overwritten: in race builds.
const Checked = true
