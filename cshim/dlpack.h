// The part of DLPack 1.x's ABI that the shim reads: https://dmlc.github.io/dlpack/latest/c_api.html
#pragma once

#include <stdint.h>

enum { DLPACK_MAJOR_VERSION = 1, DLPACK_CUDA = 2 };

typedef struct {
  void* data;
  int32_t device_type, device_index;
  int32_t dims;
  uint8_t dtype_code, dtype_bits;
  uint16_t dtype_lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
} DLTensor;

typedef struct {
  uint32_t major_version, minor_version;
  void* older_api;
  void* owning_conversions[3];
  int (*borrow_tensor)(void* object, DLTensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** out);
} DLPackExchangeAPI;
