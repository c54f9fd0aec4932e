package topology

import (
	"fmt"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// Link is how one GPU reaches another's memory.
type Link string

// The links.
const (
	SameGPU  Link = "same GPU"
	NVLink   Link = "NVLink"
	PCIe     Link = "PCIe"
	NoAccess Link = "no peer access"
	Unknown  Link = "unknown" // NVML is missing, or cannot see one of the two
)

// NVML stays open: the core's references to it are bound once, at their first use.
var openNVML = sync.OnceValue(func() error {
	if status := nvml.Init(); status != nvml.SUCCESS {
		return fmt.Errorf("NVML is not available: %w", status)
	}
	return nil
})

// DriverVersion is the version of the NVIDIA kernel driver.
func DriverVersion() (string, error) {
	if err := openNVML(); err != nil {
		return "", err
	}
	version, status := nvml.SystemGetDriverVersion()
	if status != nvml.SUCCESS {
		return "", fmt.Errorf("asking NVML for the driver's version: %w", status)
	}
	return version, nil
}

func find(uuid string) (nvml.Device, bool) {
	if openNVML() != nil {
		return nil, false
	}
	device, status := nvml.DeviceGetHandleByUUID(uuid)
	return device, status == nvml.SUCCESS
}

// allGPUs lists the UUIDs that NVML knows, whichever of them CUDA shows.
func allGPUs() (uuids []string) {
	if openNVML() != nil {
		return nil
	}
	count, _ := nvml.DeviceGetCount()
	for index := range count {
		if device, status := nvml.DeviceGetHandleByIndex(index); status == nvml.SUCCESS {
			if uuid, status := device.GetUUID(); status == nvml.SUCCESS {
				uuids = append(uuids, uuid)
			}
		}
	}
	return uuids
}

// Between says how two GPUs of this host, named by UUID, are joined.
func Between(from, to string) Link {
	if from == to {
		return SameGPU
	}
	first, foundFirst := find(from)
	second, foundSecond := find(to)
	if !foundFirst || !foundSecond {
		return Unknown
	}
	return linkOf(first, second)
}

func linkOf(from, to nvml.Device) Link {
	writes, status := from.GetP2PStatus(to, nvml.P2P_CAPS_INDEX_WRITE)
	switch {
	case status != nvml.SUCCESS || writes == nvml.P2P_STATUS_UNKNOWN:
		return Unknown
	case writes != nvml.P2P_STATUS_OK:
		return NoAccess
	}
	if nvlink, status := from.GetP2PStatus(to, nvml.P2P_CAPS_INDEX_NVLINK); status == nvml.SUCCESS && nvlink == nvml.P2P_STATUS_OK {
		return NVLink
	}
	return PCIe
}

// ActiveNVLinks counts a GPU's NVLink ports that are up.
func ActiveNVLinks(uuid string) (count int) {
	device, found := find(uuid)
	for port := 0; found && port < nvml.NVLINK_MAX_LINKS; port++ {
		if state, status := device.GetNvLinkState(port); status == nvml.SUCCESS && state == nvml.FEATURE_ENABLED {
			count++
		}
	}
	return count
}
