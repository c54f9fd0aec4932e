package cuda

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyHopperPoses(t *testing.T) {
	hopper, spark := Properties{90, 132, 227 << 10, false}, Properties{121, 48, 99 << 10, true}
	ampere, ada, portable := Properties{80, 132, 163 << 10, false}, Properties{89, 132, 99 << 10, true}, Properties{89, 132, 227 << 10, false}
	for setting, want := range map[string]Properties{"": hopper, "0": hopper, "1": portable, "89": ada, "80": ampere} {
		for actual, want := range map[Properties]Properties{hopper: want, spark: spark} {
			got, err := actual.Posing(setting)
			require.NoError(t, err)
			assert.Equal(t, want, got, setting)
		}
	}
	_, err := hopper.Posing("120")
	require.EqualError(t, err, `MOEGO_PORTABLE is "120", but must be 0, 1, 80 or 89`)
}
