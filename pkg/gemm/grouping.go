package gemm

import (
	"math"

	"moego/pkg/tensor"
)

// grouping is what the rows of a workload's groups amount to under a tile. Its fractions are means over the groups.
type grouping struct {
	rows, rowUnits, rowTiles, subtiles float64
	rowUnitsDeviation                  float64
	mostRows                           int
}

// Groups' sizes are known only roughly, so a tile must not be chosen for fitting one size exactly.
// These are samples in units of a deviation: a fifth of the size, or more for a small group, where chance counts more.
var roughSize = [...]float64{-1.4, -0.85, -0.3, 0.3, 0.85, 1.4}

// groupingOf describes groups with these numbers of rows.
func groupingOf(t Tile, sizes []int) (g grouping) {
	unitRows, _ := t.unit()
	share, squares := 1/float64(len(sizes)), 0.0
	for _, size := range sizes {
		units := float64(tensor.CeilDiv(size, unitRows))
		g.rows += share * float64(size)
		g.rowUnits += share * units
		g.rowTiles += share * float64(tensor.CeilDiv(size, t.Rows))
		g.subtiles += share * float64(tensor.CeilDiv(size, min(t.Rows, subtileRows)))
		g.mostRows = max(g.mostRows, size)
		squares += share * units * units
	}
	g.rowUnitsDeviation = math.Sqrt(max(0, squares-g.rowUnits*g.rowUnits))
	return g
}

// likelyGrouping describes groups of about this many rows.
func likelyGrouping(t Tile, w Workload, rows int) grouping {
	if w.Form.hasWholeRows() {
		return groupingOf(t, []int{rows})
	}
	var sizes [len(roughSize)]int
	deviation := max(float64(rows)/5, 2*math.Sqrt(float64(rows)))
	for i, deviations := range roughSize {
		sizes[i] = max(1, rows+int(deviations*deviation))
	}
	g := groupingOf(t, sizes[:])
	// Rows that are padded to a unit's height give away the number of units, whatever the groups' sizes are.
	// It is exact up to 64 groups, and then a little low, since `rows` has been rounded down.
	if unitRows, _ := t.unit(); unitRows == w.PaddedTo {
		units := math.Round(float64(w.Groups*(rows+w.PaddedTo/2))/float64(unitRows)) / float64(w.Groups)
		g.rowUnits, g.rowTiles, g.rowUnitsDeviation = units, units*g.rowTiles/g.rowUnits, 0
	}
	return g
}
