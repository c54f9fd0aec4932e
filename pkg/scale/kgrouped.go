package scale

import (
	"cmp"
	"fmt"
	"math"

	"moego/kernels/cpu"
	"moego/pkg/cuda"
	"moego/pkg/fault"
	"moego/pkg/tensor"
)

func groupRule(advice string) fault.Kind {
	return fault.Define(func(group int, entry uint32) error {
		return fmt.Errorf("grouped_layout[%d] is %d, but no group may have a negative size, and the groups must agree "+
			"with ks_cpu and with the rows of sf%s", group, int32(entry), advice)
	})
}

var (
	badGroup         = groupRule("")
	badOrPaddedGroup = groupRule(". Scales that cover each group's padding are not supported; " +
		"if sf only has spare rows at its end, pass use_padded_sf_layout=False")
)

// KGrouped packs FP32 scales [rows, mn] into UE8M0 words down the columns. Each group starts a new word.
type KGrouped struct {
	Scales    tensor.View
	Groups    tensor.View // each group's size along K, or its end offset; read on its own device only
	HasEnds   bool
	Alignment int     // of each group's start, if HasEnds
	Sizes     []int64 // the host's copy; with HasEnds they are upper bounds, and may be left out
	KPerScale int
	// KnownCompact says that the caller has ruled out the layout of newer DeepGEMMs, which has scales for each group's
	// padding too. Otherwise spare rows of Scales are refused wherever they could be those.
	KnownCompact bool
}

func (k *KGrouped) mayBePadded() bool { return k.HasEnds && !k.KnownCompact }

func (k *KGrouped) groupFault() fault.Kind {
	if k.mayBePadded() {
		return badOrPaddedGroup
	}
	return badGroup
}

// Shape returns the shape of the result, which is contiguous.
func (k *KGrouped) Shape() ([]int, error) {
	sf, groups := &k.Scales, k.Groups.Size(-1)
	c := tensor.CheckOn(sf.Device, sf.Name)
	c.Kind(sf, tensor.Float32, 2)
	c.Range("the number of rows of sf", sf.Size(-2), 0, maxSize)
	c.Range("the last size of sf", sf.Size(-1), 0, maxSize)
	checkGroups(&c, &k.Groups)
	c.Range("k_alignment", k.Alignment, 1, maxSize)
	if !packable(k.KPerScale) {
		c.Failf("gran_k is %d, but must be 32 or 128", k.KPerScale)
	}
	if k.HasEnds && len(k.Sizes) == 0 {
		return []int{(sf.Size(-2) + (scalesPerWord-1)*groups) / scalesPerWord, sf.Size(-1)}, c.Err
	}
	if len(k.Sizes) != groups {
		c.Failf("ks_cpu has %d entries, but must have %d like %s", len(k.Sizes), groups, k.Groups.Name)
	}
	if c.Err != nil {
		return nil, c.Err
	}
	rows, packedRows := 0, 0
	for group, size := range k.Sizes {
		if size < 0 || size > math.MaxInt32 {
			return nil, fmt.Errorf("ks_cpu[%d] is %d, but must be from 0 to %d", group, size, math.MaxInt32)
		}
		owned := tensor.CeilDiv(int(size), k.KPerScale)
		rows, packedRows = rows+owned, packedRows+words(owned)
	}
	if !k.HasEnds {
		c.Shape(sf, tensor.Float32, rows, sf.Size(-1))
	}
	return []int{packedRows, sf.Size(-1)}, c.Err
}

// Run fills a tensor that has the Shape. On a GPU it queues one kernel, and the next call reports any bad value.
func (k *KGrouped) Run(packed *tensor.View, stream cuda.Stream) error {
	shape, err := k.Shape()
	if err != nil {
		return err
	}
	c := tensor.CheckOn(k.Scales.Device, k.Scales.Name)
	c.Dense(packed, tensor.Int32, shape...)
	switch {
	case c.Err != nil || packed.Count() == 0:
		return c.Err
	case packed.Device == tensor.CPU:
		return k.runOnCPU(packed)
	}
	return k.runOnGPU(packed, stream)
}

// quartet is the rows of the source that one row of the result packs.
type quartet struct{ first, count int }

// quartets has an entry for each row of the result. Those that no group owns are empty.
func (k *KGrouped) quartets(packedRows int) ([]quartet, error) {
	all, entries := make([]quartet, packedRows), tensor.Elements[int32](&k.Groups)
	row, word, paddingAddsRows := 0, 0, false
	for group, entry := range entries {
		size := int(entry)
		if k.HasEnds {
			_, size = spanOf(entries, group, k.Alignment)
		}
		end := row + tensor.CeilDiv(size, k.KPerScale)
		overruns := end > k.Scales.Size(-2) || word+words(end-row) > packedRows
		if k.mayBePadded() && tensor.CeilDiv(tensor.Align(size, k.Alignment), k.KPerScale) != end-row {
			paddingAddsRows = true
		}
		fallsShort := (!k.HasEnds || paddingAddsRows) && group == len(entries)-1 && end < k.Scales.Size(-2)
		if size < 0 || overruns || fallsShort {
			return nil, k.groupFault().Err(group, uint32(entry))
		}
		for ; row < end; word++ {
			all[word] = quartet{row, min(scalesPerWord, end-row)}
			row += all[word].count
		}
	}
	return all, nil
}

func (k *KGrouped) runOnCPU(packed *tensor.View) error {
	quartets, err := k.quartets(packed.Size(-2))
	if err != nil {
		return err
	}
	sf, columns, errs := &k.Scales, packed.Size(-1), make([]error, len(quartets))
	cpu.Parallel(len(quartets), func(row int) {
		q, target := quartets[row], tensor.Elements[uint32](packed)[row*columns:][:columns]
		if q.count == 0 {
			clear(target)
			return
		}
		var err error
		for column := 0; column < columns && err == nil; column++ {
			target[column], err = packWord(sf, sf.At(0, q.first, column), q.first, q.count, true)
		}
		errs[row] = err
	})
	return cmp.Or(errs...)
}
