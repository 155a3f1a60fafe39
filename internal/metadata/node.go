package metadata

// NodeAt returns the id of the broker at an address, or -1 if metadata lists none. If
// several share the address, it returns the lowest.
func (c *Cluster) NodeAt(addr string) int32 {
	found := int32(-1)
	for node, nodeAddr := range c.nodes {
		if nodeAddr == addr && (found < 0 || node < found) {
			found = node
		}
	}
	return found
}
