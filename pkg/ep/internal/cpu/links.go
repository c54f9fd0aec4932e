package cpu

import "moego/pkg/topology"

// Export has nothing to do, since other processes open the memory through /proc.
func (h *Backend) Export() {}

// CheckLinks reads what the local peers wrote as they attached.
func (h *Backend) CheckLinks() ([]topology.FailedLink, error) { return h.memory.CheckLinks(), nil }
