package topology

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestIslandsFollowHostsAndPeerAccess(t *testing.T) {
	at := func(host, gpu string, outOfReach ...string) Site {
		return Site{Place{Host: host, GPU: gpu}, outOfReach}
	}
	assert.Equal(t, []int{0, 1, 0, 2, 1}, Islands([]Site{at("a", ""), at("b", ""), at("a", ""), at("c", ""), at("b", "")}))
	// Only one of two ranks may be able to see that they have no access.
	assert.Equal(t, []int{0, 0, 1, 1}, Islands([]Site{at("a", "w", "y", "z"), at("a", "x"), at("a", "y"), at("a", "z", "x")}))
}
