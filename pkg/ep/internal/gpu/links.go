package gpu

import "moego/pkg/topology"

func (g *backend) Export() {
	// If the context cannot be entered, Attach fails in the same way.
	_ = g.device.SetUp(func() error { g.memory.Export(); return nil })
}

func (g *backend) CheckLinks() (failed []topology.FailedLink, err error) {
	err = g.device.SetUp(func() (err error) {
		failed, err = g.memory.CheckLinks()
		return err
	})
	return failed, err
}
