# shellcheck shell=bash
# Finding a node's process. Each function takes the node's directory.

# node_pid prints the node's process id if it is running. The command line is
# checked because the pid file outlives a killed node and ids are reused.
node_pid() {
	local pid
	pid=$(cat "$1/pid" 2>/dev/null) &&
		grep -qaF "$1/" "/proc/$pid/cmdline" 2>/dev/null &&
		echo "$pid"
}

# await_exit waits up to $2 seconds for the node to be gone.
await_exit() {
	local deadline=$((SECONDS + $2))
	while node_pid "$1" >/dev/null; do
		((SECONDS < deadline)) || return 1
		sleep 0.1
	done
}
