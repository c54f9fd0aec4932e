package moe

import (
	"cmp"

	"moego/pkg/gemm"
	"moego/pkg/tensor"
)

// rowAlignment is that of an expert's first row, so that its scales start on 16 bytes.
const rowAlignment = 4

// Forward groups the tokens by expert, passes them through two GEMMs, and sums them back.
type Forward struct {
	Experts Experts
	Inputs
	Options

	// Addend is optional: a BF16 row for each token, which joins its sum after the slots and before the rounding. It may
	// be Out itself.
	Addend tensor.View

	// OutInWorkspace suits sums that are only sent on. They then take the place of the activations.
	OutInWorkspace bool
	Out, Workspace tensor.View

	// Keeps asks for Kept, which spares a Backward from repeating this pass. It does not change the bits of Out. With a
	// Group, a captured pass keeps nothing.
	Keeps     bool
	Kept      tensor.View
	onlyKeeps bool // and computes no Out

	multiplied *Experts // the Experts, or their cast
	cast       Experts

	packing packing
	gemms   swigluGEMMs
	few     fewTokens // which takes the place of those two, if it suits
}

// Plan is that of a Pass.
func (f *Forward) Plan(outputs []*tensor.View) ([]*tensor.View, error) {
	if err := f.checkPlain(&f.Experts, rowAlignment); err != nil {
		return nil, err
	}
	x := &f.Tokens.Values
	f.Out = tensor.Describe("values", x.Device, tensor.BFloat16, x.Size(-2), x.Size(-1))
	if !f.OutInWorkspace {
		outputs = append(outputs, &f.Out)
	}
	f.Kept = tensor.View{}
	if f.Keeps {
		f.Kept = describeKept(&f.Experts, x.Device, f.mostSlots())
		outputs = append(outputs, &f.Kept)
	}
	f.Workspace = tensor.View{Device: x.Device}
	f.Workspace = f.layOut()
	return append(outputs, &f.Workspace), nil
}

func (f *Forward) layOut() tensor.View {
	w := workspace{device: f.Workspace.Device, base: f.Workspace.Data}
	if f.few.layOut(&w, f) {
		return w.describe()
	}
	p := &f.packing
	f.multiplied = w.takeMultiplied(&f.Experts, &f.cast)
	p.layOut(&w, &f.Inputs, f.Experts.count(), rowAlignment)
	p.counters = w.take("the GEMMs' counters", tensor.Int32, 2)
	results, rows := f.layOutRows(&w)

	afterwards := w
	f.gemms.kept = partsOf(&f.Kept, &f.Experts)
	f.gemms.layOut(&w, f.multiplied, rows, &results, &p.ends, f.likelySlots())
	f.gemms.gateUp.Sources = p.sources
	f.gemms.setCounters(&p.counters)
	if f.OutInWorkspace {
		afterwards.place(&f.Out)
		w.used = max(w.used, afterwards.used)
	}
	return w.describe()
}

// Gathering slows a GEMM's main loop by a tenth or more, and saves writing a row for each slot. That pays where a row is
// multiplied by few tiles, and while memory sets the pace: with few rows, and tiles enough for all the SMs.
const (
	narrowIntermediate  = 768
	mostGatheredRows    = 160 // of an expert, up to the next size, and fewer in proportion beyond it
	wideIntermediate    = 2048
	fewestGatheredTiles = 100
)

func (f *Forward) gathers() bool {
	experts, intermediate := f.Experts.count(), f.Experts.intermediate()
	hasFewRows := f.likelySlots() <= experts*mostGatheredRows*wideIntermediate/max(intermediate, wideIntermediate)
	pays := intermediate <= narrowIntermediate || hasFewRows && experts*intermediate >= fewestGatheredTiles*scaleBlock
	return pays && !f.Keeps && f.multiplied.gatesInGEMM(&f.Tokens) && gemm.CanGather(f.Out.Device)
}

// layOutRows returns what the first GEMM reads, and the results. Those overwrite it, which spares L2 from writing it back.
func (f *Forward) layOutRows(w *workspace) (results tensor.View, rows *Rows) {
	p, hidden, fp8 := &f.packing, f.Experts.hidden(), f.multiplied.Down.fp8()
	p.rows, rows = Rows{}, &f.Tokens
	if !f.gathers() {
		results = w.take("the results", tensor.BFloat16, p.capacity, hidden)
		p.rows = Rows{Values: results}
		if fp8 {
			p.rows.Values.DType, p.rows.Scales = tensor.E4M3, w.takeScales(cmp.Or(f.Tokens.Scales.DType, tensor.Float32), p.capacity, hidden)
		}
		return results, &p.rows
	}

	p.sources = w.take("the sources", tensor.Int32, p.capacity)
	before := *w
	results = w.take("the results", tensor.BFloat16, p.capacity, hidden)
	if fp8 && !f.Tokens.fp8() {
		p.rows, rows = before.takeTokens(f.TopKIdx.Size(-2), hidden), &p.rows
		w.used = max(w.used, before.used)
	}
	return results, rows
}

// Run is that of a Pass.
func (f *Forward) Run() error {
	f.layOut()
	if f.few.suits {
		return f.few.run(f)
	}
	s := steps{Options: &f.Options}
	device := f.Tokens.Values.Device
	if _, isLoaded := packingProgram.loaded.Peek(int(device)); !isLoaded && device != tensor.CPU {
		wait := f.gemms.startLoading(&f.Options)
		_, _, s.err = packingProgram.load(device)
		wait()
	}
	stopsEarly := f.onlyKeeps && !f.Experts.Form.hasOutputStep()
	s.castExperts(&f.Experts, &f.cast, stopsEarly)
	f.packing.pack(&s, &f.Tokens, &f.packing.rows)
	if stopsEarly {
		s.runGEMM(&f.gemms.gateUp, &f.gemms.copyRoom, false)
		return s.err
	}
	f.gemms.run(&s)
	if !f.onlyKeeps {
		f.packing.sum(&s, &f.gemms.results, &f.TopKWeights, &f.Addend, &f.Out)
	}
	return s.err
}

// likelySlots is about how many top-k slots have an expert.
func (in *Inputs) likelySlots() int { return cmp.Or(in.Slots, in.ExpectedSlots, in.TopKIdx.Count()) }
