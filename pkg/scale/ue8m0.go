package scale

import (
	"fmt"
	"math"
	"unsafe"

	"moego/pkg/fault"
	"moego/pkg/tensor"
)

const (
	scalesPerWord   = 4
	mantissaBits    = 23
	signAndMantissa = 1<<31 | (1<<mantissaBits - 1)
	nanExponent     = 0xFF
)

var lossyScale = fault.Define(func(row int, bits uint32) error {
	return fmt.Errorf("sf holds %v in row %d, but only 0 and positive powers of two can be packed into UE8M0",
		math.Float32frombits(bits), row)
})

func words(scales int) int { return tensor.CeilDiv(scales, scalesPerWord) }

func packable(scaleK int) bool { return scaleK == 32 || scaleK == 128 }

// packWord packs up to four scales, from first on. They run down a column of sf if down, and else along a row.
func packWord(sf *tensor.View, first unsafe.Pointer, row, count int, down bool) (word uint32, err error) {
	step, rowStep := sf.Stride(-1), 0
	if down {
		step, rowStep = sf.Stride(-2), 1
	}
	for i := range min(count, scalesPerWord) {
		bits := *(*uint32)(unsafe.Add(first, i*step*4))
		if math.IsNaN(float64(math.Float32frombits(bits))) {
			bits = nanExponent << mantissaBits
		}
		if bits&signAndMantissa != 0 {
			return 0, lossyScale.Err(row+i*rowStep, bits)
		}
		word |= bits >> mantissaBits << (8 * i)
	}
	return word, nil
}

// spanOf reads ends as end offsets. A group starts at the first aligned place after the previous one's end, and its size
// is negative if it ends before that.
func spanOf(ends []int32, group, alignment int) (start, size int) {
	previous, end := 0, int(ends[group])
	if group > 0 {
		previous = max(int(ends[group-1]), 0)
	}
	start = tensor.Align(previous, alignment)
	if end == previous {
		return start, 0
	}
	return start, end - start
}

func checkGroups(c *tensor.Check, entries *tensor.View) {
	c.Kind(entries, tensor.Int32, 1)
	c.Dense(entries, tensor.Int32, entries.Size(-1))
	c.Range("the number of groups", entries.Size(-1), 0, maxSize)
}
