// The CUDA driver calls that moego makes, declared by hand so that building needs no toolkit.
// Handles travel as integers. https://docs.nvidia.com/cuda/cuda-driver-api/
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef uintptr_t Handle;

// CUmemLocation, CUmemAllocationProp and CUmemAccessDesc.
typedef struct {
  int kind, id;
} MemoryLocation;
typedef struct {
  int kind, handle_types;
  MemoryLocation location;
  Handle win32_metadata;
  unsigned char flags[8];
} AllocationProperties;
typedef struct {
  MemoryLocation location;
  int flags;
} MemoryAccess;

// Each row gives a symbol, its parameters and their names. Go calls it as driver_<symbol>.
#define DRIVER_FUNCTIONS(F)                                                                                       \
  F(cuInit, (unsigned flags), (flags))                                                                            \
  F(cuDriverGetVersion, (int* version), (version))                                                                \
  F(cuGetErrorString, (int status, const char** text), (status, text))                                            \
  F(cuDeviceGetCount, (int* count), (count))                                                                      \
  F(cuDeviceGetName, (char* name, int bytes, int device), (name, bytes, device))                                  \
  F(cuDeviceGetUuid_v2, (void* uuid, int device), (uuid, device))                                                 \
  F(cuDeviceTotalMem_v2, (size_t* bytes, int device), (bytes, device))                                            \
  F(cuDeviceGetAttribute, (int* value, int attribute, int device), (value, attribute, device))                    \
  F(cuDevicePrimaryCtxRetain, (Handle * context, int device), (context, device))                                  \
  F(cuCtxGetCurrent, (Handle * context), (context))                                                               \
  F(cuCtxSetCurrent, (Handle context), (context))                                                                 \
  F(cuCtxSynchronize, (void), ())                                                                                 \
  F(cuMemGetInfo_v2, (size_t* available, size_t* total), (available, total))                                      \
  F(cuMemAlloc_v2, (uint64_t* address, size_t bytes), (address, bytes))                                           \
  F(cuMemFree_v2, (uint64_t address), (address))                                                                  \
  F(cuMemHostAlloc, (void** memory, size_t bytes, unsigned flags), (memory, bytes, flags))                        \
  F(cuMemFreeHost, (void* memory), (memory))                                                                      \
  F(cuMemcpyHtoD_v2, (uint64_t target, const void* source, size_t bytes), (target, source, bytes))                \
  F(cuMemcpyDtoHAsync_v2, (void* target, uint64_t source, size_t bytes, Handle stream),                           \
    (target, source, bytes, stream))                                                                              \
  F(cuMemsetD2D8Async,                                                                                            \
    (uint64_t address, size_t pitch, unsigned char value, size_t width, size_t rows, Handle stream),              \
    (address, pitch, value, width, rows, stream))                                                                 \
  F(cuMemsetD8_v2, (uint64_t address, unsigned char value, size_t bytes), (address, value, bytes))                \
  F(cuMemsetD32_v2, (uint64_t address, unsigned value, size_t words), (address, value, words))                    \
  F(cuMemGetAllocationGranularity, (size_t* bytes, const AllocationProperties* properties, int option),           \
    (bytes, properties, option))                                                                                  \
  F(cuMemCreate, (uint64_t* handle, size_t bytes, const AllocationProperties* properties, uint64_t flags),        \
    (handle, bytes, properties, flags))                                                                           \
  F(cuMemRelease, (uint64_t handle), (handle))                                                                    \
  F(cuMemExportToShareableHandle, (int* descriptor, uint64_t handle, int type, uint64_t flags),                   \
    (descriptor, handle, type, flags))                                                                            \
  F(cuMemImportFromShareableHandle, (uint64_t* handle, Handle descriptor, int type), (handle, descriptor, type))  \
  F(cuMemAddressReserve, (uint64_t* address, size_t bytes, size_t alignment, uint64_t hint, uint64_t flags),      \
    (address, bytes, alignment, hint, flags))                                                                     \
  F(cuMemAddressFree, (uint64_t address, size_t bytes), (address, bytes))                                         \
  F(cuMemMap, (uint64_t address, size_t bytes, size_t offset, uint64_t handle, uint64_t flags),                   \
    (address, bytes, offset, handle, flags))                                                                      \
  F(cuMemUnmap, (uint64_t address, size_t bytes), (address, bytes))                                               \
  F(cuMemSetAccess, (uint64_t address, size_t bytes, const MemoryAccess* access, size_t count),                   \
    (address, bytes, access, count))                                                                              \
  F(cuModuleLoadData, (Handle * module, const void* image), (module, image))                                      \
  F(cuModuleGetFunction, (Handle * function, Handle module, const char* name), (function, module, name))          \
  F(cuFuncSetAttribute, (Handle function, int attribute, int value), (function, attribute, value))                \
  F(cuLaunchKernelEx, (const void* config, Handle function, void** parameters, void** extra),                     \
    (config, function, parameters, extra))                                                                        \
  F(cuTensorMapEncodeTiled,                                                                                       \
    (void* map, int type, uint32_t dims, uint64_t address, const uint64_t* sizes, const uint64_t* strides,        \
     const uint32_t* box, const uint32_t* steps, int interleave, int swizzle, int promotion, int fill),           \
    (map, type, dims, address, sizes, strides, box, steps, interleave, swizzle, promotion, fill))                 \
  F(cuEventCreate, (Handle * event, unsigned flags), (event, flags))                                              \
  F(cuEventRecord, (Handle event, Handle stream), (event, stream))                                                \
  F(cuEventDestroy_v2, (Handle event), (event))                                                                   \
  F(cuStreamQuery, (Handle stream), (stream))                                                                     \
  F(cuStreamWaitEvent, (Handle stream, Handle event, unsigned flags), (stream, event, flags))                     \
  F(cuStreamGetCaptureInfo_v2, (Handle stream, int* status, uint64_t* id, void* graph, void* nodes, void* count), \
    (stream, status, id, graph, nodes, count))                                                                    \
  F(cuThreadExchangeStreamCaptureMode, (int* mode), (mode))

#define DRIVER_DECLARE(symbol, parameters, names) int driver_##symbol parameters;
DRIVER_FUNCTIONS(DRIVER_DECLARE)

// Opens the driver. Returns NULL, or what went wrong.
const char* driver_open(void);

// Gives the SMs of a stream's green context, or 0 if it has none.
int driver_stream_sms(Handle stream, unsigned* sms);

// The parameter is not a void*, whose target cgo would search for Go pointers on every call.
int driver_launch(Handle function, Handle stream, unsigned blocks, unsigned threads, unsigned shared_bytes,
                  unsigned cluster_blocks, int dependent, char* parameter);

int driver_encode_map(void* map, int type, uint64_t address, const uint64_t* sizes, const uint64_t* strides,
                      const uint32_t* box, int swizzle);
