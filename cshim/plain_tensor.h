// A test, in a few nanoseconds, that a tensor's values are plainly in its own storage. DLPack does not say: it exports
// wrappers, lazily negated views and freed storages like any other tensor.
//
// It reads fields of PyTorch's objects, at offsets that moego/_runtime/tensors.py finds as the core starts.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "dlpack.h"

// The twin of Fields in moego/_runtime/tensors.py. Offsets are in bytes.
typedef struct {
  unsigned long long plain_keys;  // the dispatch keys that leave values as they are stored; 0 if a field was not found
  int impl_offset;                // in the Python object
  int keys_offset, storage_offset;  // in c10::TensorImpl
  int data_offset, bytes_offset;    // in c10::StorageImpl
} TensorFields;

static inline uintptr_t word_at(uintptr_t object, int offset) { return *(const uintptr_t*)(object + offset); }

static inline bool has_plain_keys(const TensorFields* fields, const void* object) {
  if (!fields->plain_keys) return false;
  uintptr_t impl = word_at((uintptr_t)object, fields->impl_offset);
  return !(word_at(impl, fields->keys_offset) & ~fields->plain_keys);
}

// Follows has_plain_keys. `tensor` is the object's export.
static inline bool fits_storage(const TensorFields* fields, const void* object, const DLTensor* tensor) {
  uint64_t elements_spanned = 1;
  for (int i = 0; i < tensor->dims; i++) {
    if (tensor->shape[i] == 0) return true;
    elements_spanned += (tensor->shape[i] - 1) * tensor->strides[i];
  }
  uintptr_t storage = word_at(word_at((uintptr_t)object, fields->impl_offset), fields->storage_offset);
  if (!storage) return false;
  uintptr_t start = word_at(storage, fields->data_offset), first = (uintptr_t)tensor->data + tensor->byte_offset;
  uintptr_t end = first + elements_spanned * (tensor->dtype_bits * tensor->dtype_lanes / 8);
  return start && first >= start && end <= start + word_at(storage, fields->bytes_offset);
}
