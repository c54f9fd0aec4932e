package moe

import (
	"cmp"
	"slices"
	"unsafe"

	"moego/pkg/ep"
	"moego/pkg/tensor"
)

// roundTrip is the way of tokens through slots, which the layer's decode path and Mega MoE share: a dispatch that packs
// a row for each top-k slot by expert, and its combine. The rows arrive in the workspace of the experts' GEMMs.
type roundTrip struct {
	*steps
	// layOut takes what the GEMMs need besides the rows and their results.
	layOut func(w *workspace)
	// describeKept is optional, and follows the wait for the counts. What it returns is allocated with the workspace.
	describeKept func() *tensor.View

	dispatch      *ep.Call
	bias          tensor.View // optional: the combine's
	likelyTokens  int         // optional: the mean of the ranks' tokens
	rows          Rows
	results, ends tensor.View
	likelySlots   int
}

// deliver makes the dispatch, whose inputs and sizes must be set. It waits for the counts, so that memory follows the
// tokens; but if roomTokens is not 0, it has room for so many from each rank instead.
func (t *roundTrip) deliver(roomTokens int) {
	c, topK := t.dispatch, t.dispatch.In.TopKIdx.Size(-1)
	c.Operation, c.Layout, c.Hybrid, c.ColumnMajorScales = ep.Dispatch, ep.PackedByExpert, true, true
	c.Handle.Alignment, c.WaitsForCounts = rowAlignment, roomTokens == 0
	if roomTokens > 0 {
		padding := c.Handle.Experts / t.Buffer.Ranks * (rowAlignment - 1)
		c.Room = (t.Buffer.Ranks*roomTokens*topK + padding) / rowAlignment * rowAlignment
	}
	t.do(func(*Options) error { return t.Buffer.Run(c, t) })
}

// Serve passes every request on to the client, but turns the one for the rows into one for a workspace.
func (t *roundTrip) Serve(request *ep.Request) error {
	if !slices.Contains(request.Tensors, &t.dispatch.Out.Values) {
		return t.Client.Serve(request)
	}
	var memory tensor.View
	outputs := []*tensor.View{&memory}
	if t.describeKept != nil {
		outputs = append(outputs, t.describeKept())
	}
	memory = t.placeRows(request.Tensors, nil)
	if err := t.Client.Serve(&ep.Request{Need: ep.NeedsOutputs, Tensors: outputs}); err != nil {
		return err
	}
	t.placeRows(request.Tensors, memory.Data)
	return nil
}

func (t *roundTrip) placeRows(outputs []*tensor.View, base unsafe.Pointer) tensor.View {
	c, w := t.dispatch, workspace{device: t.Buffer.Device, base: base}
	t.results = w.take("the results", tensor.BFloat16, c.Room, c.Shape.Hidden)
	for _, output := range outputs {
		if output != &c.Out.Values {
			w.place(output)
		}
	}
	c.Out.Values.Data = t.results.Data // overwriting the rows spares L2 from writing them back
	t.rows = Rows{c.Out.Values, c.Out.Scales}

	t.ends = tensor.Describe("the experts' ends", w.device, tensor.Int32, c.Shape.LocalExperts())
	if c.Handle.Record.Data != nil {
		t.ends.Data = c.Handle.Record.At(0, 0, ep.DescribeHandle(c, t.Buffer.Ranks).Ends)
	}
	t.likelySlots = cmp.Or(t.likelyTokens, c.Shape.Tokens, 1) * c.Shape.TopK
	if c.WaitsForCounts {
		t.likelySlots = countedSlots(c)
	}
	t.layOut(&w)
	return w.describe()
}

// countedSlots is the number of top-k slots that a dispatch has found to have an expert here, or 0 if it has not waited.
func countedSlots(dispatch *ep.Call) (slots int) {
	for _, rows := range dispatch.Totals[min(1, len(dispatch.Totals)):] {
		slots += rows
	}
	return slots
}

// combine returns the results, and then their sums. It describes those unless they are given.
func (t *roundTrip) combine(reduction ep.Reduction, sums tensor.View) tensor.View {
	d := t.dispatch
	c := &ep.Call{
		Operation: ep.Combine, Layout: d.Layout, Reduction: reduction, Handle: d.Handle, Room: d.Room, Stream: d.Stream,
		In: ep.Rows{Values: t.results}, Out: ep.Rows{Values: sums}, Biases: [2]tensor.View{t.bias},
	}
	if reduction.Weighs {
		c.In.TopKWeights = d.Out.TopKWeights
	}
	return t.call(c).Values
}
