package topology

import (
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/stretchr/testify/assert"
)

type fakeGPU struct {
	nvml.Device
	writes, nvlink nvml.GpuP2PStatus
	status         nvml.Return
}

func (g fakeGPU) GetP2PStatus(_ nvml.Device, capability nvml.GpuP2PCapsIndex) (nvml.GpuP2PStatus, nvml.Return) {
	if capability == nvml.P2P_CAPS_INDEX_NVLINK {
		return g.nvlink, g.status
	}
	return g.writes, g.status
}

func TestLinks(t *testing.T) {
	const yes, no = nvml.P2P_STATUS_OK, nvml.P2P_STATUS_NOT_SUPPORTED
	assert.Equal(t, NVLink, linkOf(fakeGPU{writes: yes, nvlink: yes}, nil))
	assert.Equal(t, PCIe, linkOf(fakeGPU{writes: yes, nvlink: no}, nil))
	assert.Equal(t, NoAccess, linkOf(fakeGPU{writes: no, nvlink: no}, nil))
	assert.Equal(t, Unknown, linkOf(fakeGPU{status: nvml.ERROR_NOT_SUPPORTED}, nil))
	assert.Equal(t, SameGPU, Between("GPU-1", "GPU-1"))
	assert.Equal(t, Unknown, Between("GPU-1", "GPU-2"))
}
