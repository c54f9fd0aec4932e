package topology

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestIslandsFollowHostsAndPeerAccess(t *testing.T) {
	at := func(host, gpu string, outOfReach ...string) Site {
		return Site{Place: Place{Host: host, GPU: gpu}, OutOfReach: outOfReach}
	}
	assert.Equal(t, []int{0, 1, 0, 2, 1}, Islands([]Site{at("a", ""), at("b", ""), at("a", ""), at("c", ""), at("b", "")}))
	// Only one of two ranks may be able to see that they have no access.
	assert.Equal(t, []int{0, 0, 1, 1}, Islands([]Site{at("a", "w", "y", "z"), at("a", "x"), at("a", "y"), at("a", "z", "x")}))
}

func TestAFailedLinkSeparatesItsRanksWhicheverFoundIt(t *testing.T) {
	for finder := range 2 {
		for _, link := range []FailedLink{{Writer: 0, Owner: 1}, {Writer: 1, Owner: 0}} {
			sites := make([]Site, 3)
			sites[finder].FailedLinks = []FailedLink{link}
			assert.Equal(t, []int{0, 1, 0}, Islands(sites))
		}
	}
}

func TestAnIsolatedRankIsAnIslandOfItsOwn(t *testing.T) {
	assert.Equal(t, []int{0, 1, 1, 2}, Islands([]Site{{Isolated: true}, {}, {}, {Isolated: true}}))
}

func TestDisablingP2PSeparatesOnlyDifferentGPUs(t *testing.T) {
	for setting, want := range map[string][]int{"1": {0, 1, 0}, "0": {0, 0, 0}, "": {0, 0, 0}} {
		t.Setenv("NCCL_P2P_DISABLE", setting)
		var sites []Site
		for _, gpu := range []string{"x", "y", "x"} {
			site, err := Survey(gpu)
			require.NoError(t, err)
			sites = append(sites, site)
		}
		assert.Equal(t, want, Islands(sites), setting)
	}
}
