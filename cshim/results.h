// Makes Python objects of the words that an entry returns. pkg/frame/frame.h lays them out.
//
// Each take_* function moves `words` past what it has read, and returns a new reference, or NULL with an exception set.
#pragma once

#include <Python.h>
#include <string.h>

#include "../pkg/frame/frame.h"

typedef PyObject* Take(const int64_t** words);

static int64_t take_word(const int64_t** words) { return *(*words)++; }

static int64_t words_for_bytes(int64_t bytes) { return (bytes + 7) / 8; }

static PyObject* take_int(const int64_t** words) { return PyLong_FromLongLong(take_word(words)); }

static PyObject* take_text(const int64_t** words) {
  int64_t bytes = take_word(words);
  const char* text = (const char*)*words;
  *words += words_for_bytes(bytes);
  return PyUnicode_FromStringAndSize(text, bytes);
}

static PyObject* take_tuple(const int64_t** words, int64_t count, Take* take_item) {
  PyObject* tuple = PyTuple_New(count);
  for (int64_t i = 0; tuple && i < count; i++) {
    PyObject* item = take_item(words);
    if (!item || PyTuple_SetItem(tuple, i, item)) Py_CLEAR(tuple);
  }
  return tuple;
}

static PyObject* take_list(const int64_t** words, int64_t count, Take* take_item) {
  PyObject* list = PyList_New(count);
  for (int64_t i = 0; list && i < count; i++) {
    PyObject* item = take_item(words);
    if (!item || PyList_SetItem(list, i, item)) Py_CLEAR(list);
  }
  return list;
}

// Returns (name, shape, strides, dtype).
static PyObject* take_new_description(const int64_t** words) {
  int64_t dtype = take_word(words);
  int64_t dims = take_word(words);
  PyObject* shape = take_tuple(words, dims, take_int);
  PyObject* strides = shape ? take_tuple(words, dims, take_int) : NULL;
  PyObject* name = strides ? take_text(words) : NULL;
  PyObject* description = name ? Py_BuildValue("OOOL", name, shape, strides, (long long)dtype) : NULL;
  Py_XDECREF(shape);
  Py_XDECREF(strides);
  Py_XDECREF(name);
  return description;
}

// Call after call describes the same tensors, and a description is immutable, so recent ones are used again. The GIL
// guards them.
enum { DESCRIPTION_SLOT_BITS = 8, MAX_DESCRIPTION_WORDS = 23 };
typedef struct {
  PyObject* description;
  int64_t words[MAX_DESCRIPTION_WORDS];
} DescriptionSlot;
static DescriptionSlot recent_descriptions[1 << DESCRIPTION_SLOT_BITS];

static DescriptionSlot* slot_for(const int64_t* words, int64_t count) {
  const uint64_t golden_ratio = 0x9E3779B97F4A7C15;  // Fibonacci hashing, whose top bits depend on all others
  uint64_t hash = 0;
  for (int64_t i = 0; i < count; i++) hash = (hash + words[i]) * golden_ratio;
  return &recent_descriptions[hash >> (64 - DESCRIPTION_SLOT_BITS)];
}

static PyObject* take_description(const int64_t** words) {
  const int64_t* first = *words;
  int64_t dims = first[1], name_offset = 2 + 2 * dims;
  int64_t count = name_offset + 1 + words_for_bytes(first[name_offset]);
  if (count > MAX_DESCRIPTION_WORDS) return take_new_description(words);

  DescriptionSlot* slot = slot_for(first, count);
  if (slot->description && !memcmp(slot->words, first, count * sizeof *first)) {
    *words += count;
    return Py_NewRef(slot->description);
  }
  PyObject* description = take_new_description(words);
  if (!description) return NULL;
  Py_XDECREF(slot->description);
  slot->description = Py_NewRef(description);
  memcpy(slot->words, first, count * sizeof *first);
  return description;
}

static PyObject* take_result(const int64_t** words) {
  int64_t kind = take_word(words);
  switch (kind) {
    case RESULT_NONE:
      Py_RETURN_NONE;
    case RESULT_BOOL:
      return PyBool_FromLong(take_word(words));
    case RESULT_INT:
      return take_int(words);
    case RESULT_TEXT:
      return take_text(words);
    case RESULT_INTS:
      return take_list(words, take_word(words), take_int);
    case RESULT_TENSORS:
      return take_list(words, take_word(words), take_description);
    case RESULT_TUPLE:
      return take_tuple(words, take_word(words), take_result);
  }
  return PyErr_Format(PyExc_RuntimeError, "internal error in moego: a result is of kind %lld", (long long)kind);
}
