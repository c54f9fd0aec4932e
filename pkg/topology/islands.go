package topology

import "slices"

// Site is a rank's place, and what it has found out about the GPUs around it.
type Site struct {
	Place
	OutOfReach []string // the UUIDs of this host's GPUs that its own has no peer access to
}

// Survey describes this process, as a rank on the GPU with that UUID or else on the CPU.
func Survey(gpu string) (Site, error) {
	place, err := Here(gpu)
	if gpu == "" {
		return Site{Place: place}, err
	}
	return Site{place, slices.DeleteFunc(allGPUs(), func(other string) bool { return Between(gpu, other) != NoAccess })}, err
}

// Islands sorts ranks into sets that can all map each other's memory: the ranks of a host, or fewer where its GPUs lack
// peer access. It returns each rank's island, numbered in the order of their first ranks.
func Islands(sites []Site) []int {
	var members [][]Site
	islands := make([]int, len(sites))
	for rank, site := range sites {
		island := slices.IndexFunc(members, func(others []Site) bool { return !slices.ContainsFunc(others, site.isApartFrom) })
		if island < 0 {
			island, members = len(members), append(members, nil)
		}
		islands[rank], members[island] = island, append(members[island], site)
	}
	return islands
}

func (s Site) isApartFrom(other Site) bool {
	return s.Host != other.Host || slices.Contains(s.OutOfReach, other.GPU) || slices.Contains(other.OutOfReach, s.GPU)
}

// SharesProcessAndGPU says whether a rank has a peer that is a thread of its process, on the same device.
func SharesProcessAndGPU(rank int, sites []Site) bool {
	for other, site := range sites {
		if other != rank && site.Place == sites[rank].Place {
			return true
		}
	}
	return false
}
