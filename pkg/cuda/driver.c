#include "driver.h"

#include <dlfcn.h>
#include <string.h>

#define DRIVER_DEFINE(symbol, parameters, names) \
  static int(*found_##symbol) parameters;        \
  int driver_##symbol parameters { return found_##symbol names; }
DRIVER_FUNCTIONS(DRIVER_DEFINE)

// These came with CUDA 12.4, as green contexts did, so an older driver may lack them.
static int (*found_cuStreamGetGreenCtx)(Handle stream, Handle* context);
static int (*found_cuGreenCtxGetDevResource)(Handle context, void* resource, int type);

const char* driver_open(void) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) return dlerror();
#define DRIVER_FIND(symbol, parameters, names) \
  if (!(found_##symbol = dlsym(library, #symbol))) return dlerror();
  DRIVER_FUNCTIONS(DRIVER_FIND)
  found_cuStreamGetGreenCtx = dlsym(library, "cuStreamGetGreenCtx");
  found_cuGreenCtxGetDevResource = dlsym(library, "cuGreenCtxGetDevResource");
  return NULL;
}

int driver_stream_sms(Handle stream, unsigned* sms) {
  enum { SM_RESOURCE = 1 };
  *sms = 0;
  if (!found_cuStreamGetGreenCtx || !found_cuGreenCtxGetDevResource) return 0;
  Handle context = 0;
  int status = found_cuStreamGetGreenCtx(stream, &context);
  if (status || !context) return status;
  struct {  // CUdevResource, which has 144 bytes in CUDA 13.0, with room to grow
    _Alignas(8) char header[96];
    unsigned sms;
    char rest[924];
  } resource = {0};
  status = found_cuGreenCtxGetDevResource(context, &resource, SM_RESOURCE);
  *sms = resource.sms;
  return status;
}

// CUlaunchAttribute and CUlaunchConfig.
typedef struct {
  int id;
  _Alignas(8) unsigned value[16];
} LaunchAttribute;
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
} LaunchConfig;
enum { CLUSTER_DIMENSION = 4, PROGRAMMATIC_STREAM_SERIALIZATION = 6 };

int driver_launch(Handle function, Handle stream, unsigned blocks, unsigned threads, unsigned shared_bytes,
                  unsigned cluster_blocks, int dependent, char* parameter) {
  LaunchAttribute attributes[2];
  LaunchConfig config = {{blocks, 1, 1}, {threads, 1, 1}, shared_bytes, stream, attributes, 0};
  if (cluster_blocks > 1) {
    attributes[config.attribute_count++] = (LaunchAttribute){CLUSTER_DIMENSION, {cluster_blocks, 1, 1}};
  }
  if (dependent) attributes[config.attribute_count++] = (LaunchAttribute){PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
  return driver_cuLaunchKernelEx(&config, function, (void**)&parameter, NULL);
}

int driver_encode_map(void* map, int type, uint64_t address, const uint64_t* sizes, const uint64_t* strides,
                      const uint32_t* box, int swizzle) {
  enum { NO_INTERLEAVE = 0, PROMOTE_TO_256_BYTES = 3, FILL_WITH_ZEROS = 0 };
  static const uint32_t steps[3] = {1, 1, 1};
  _Alignas(128) char aligned[128];  // Go cannot align its own copy
  int status = driver_cuTensorMapEncodeTiled(aligned, type, 3, address, sizes, strides, box, steps, NO_INTERLEAVE,
                                             swizzle, PROMOTE_TO_256_BYTES, FILL_WITH_ZEROS);
  memcpy(map, aligned, sizeof aligned);
  return status;
}
