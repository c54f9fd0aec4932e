package topology

import (
	"slices"

	"moego/pkg/env"
)

// Site is a rank's place, and what is known of its links to the ranks around it.
type Site struct {
	Place
	OutOfReach  []string     // the UUIDs of this host's GPUs that its own has no peer access to
	DisablesP2P bool         // it shares memory only with ranks on its own GPU
	Isolated    bool         // it shares memory with no rank
	FailedLinks []FailedLink // those that it has found
}

// FailedLink says that one rank could not map another's memory, or that its write did not arrive there.
type FailedLink struct {
	Writer, Owner int
	Cause         string
}

// Survey describes this process, as a rank on the GPU with that UUID or else on the CPU.
func Survey(gpu string) (Site, error) {
	place, err := Here(gpu)
	if gpu == "" {
		return Site{Place: place}, err
	}
	outOfReach := slices.DeleteFunc(allGPUs(), func(other string) bool { return Between(gpu, other) != NoAccess })
	return Site{Place: place, OutOfReach: outOfReach, DisablesP2P: env.Get("NCCL_P2P_DISABLE") == "1"}, err
}

// Islands sorts ranks into sets that can all map each other's memory: the ranks of a host, or fewer where their sites
// rule out a link. It returns each rank's island, numbered in the order of their first ranks.
func Islands(sites []Site) []int {
	failed := map[[2]int]bool{} // by the lower rank and the higher
	for _, site := range sites {
		for _, link := range site.FailedLinks {
			failed[[2]int{min(link.Writer, link.Owner), max(link.Writer, link.Owner)}] = true
		}
	}
	var members [][]int
	islands := make([]int, len(sites))
	for rank, site := range sites {
		isApart := func(lower int) bool {
			return failed[[2]int{lower, rank}] || site.rulesOut(sites[lower]) || sites[lower].rulesOut(site)
		}
		island := slices.IndexFunc(members, func(others []int) bool { return !slices.ContainsFunc(others, isApart) })
		if island < 0 {
			island, members = len(members), append(members, nil)
		}
		islands[rank], members[island] = island, append(members[island], rank)
	}
	return islands
}

func (s Site) rulesOut(other Site) bool {
	return s.Host != other.Host || s.Isolated || s.DisablesP2P && s.GPU != other.GPU || slices.Contains(s.OutOfReach, other.GPU)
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
