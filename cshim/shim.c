// moego._shim: turns Python arguments into a call frame, and the frame's outcome into a value or an exception.
// It holds no Go, so it is safe to import before a fork.
#include <Python.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../pkg/frame/frame.h"
#include "dlpack.h"
#include "plain_tensor.h"
#include "results.h"

// What start() was given. moego/_shim.pyi describes each.
static PyObject *tensor_type, *resolve_tensor, *tracing_hints, *refuse_tracing, *open_transports, *raise_missing_ranks;
static TensorFields tensor_fields;
static const DLPackExchangeAPI* exchange;
static bool go_started, go_lost;

// Only the forking thread survives a fork, and the Go runtime would wait for its others for ever.
static void after_fork_in_child(void) { go_lost = go_started; }

static PyObject* refuse_after_fork(void) {
  PyErr_SetString(PyExc_RuntimeError,
                  "moego was used before fork(), so this child process cannot use it: fork before the first call, or "
                  "use the 'spawn' start method");
  return NULL;
}

static void describe_tensor(const DLTensor* tensor, Argument* argument) {
  argument->kind = ARGUMENT_TENSOR;
  argument->data = (char*)tensor->data + tensor->byte_offset;
  argument->dims = tensor->dims;
  argument->device_type = tensor->device_type;
  argument->device_index = tensor->device_index;
  argument->dtype_code = tensor->dtype_code;
  argument->dtype_bits = tensor->dtype_bits;
  argument->dtype_lanes = tensor->dtype_lanes;
  // Copied, because the borrowed arrays may change once the GIL is released.
  for (int i = 0; i < tensor->dims && i < FRAME_MAX_DIMS; i++) {
    argument->shape[i] = tensor->shape[i];
    argument->strides[i] = tensor->strides[i];
  }
}

// Go knows the argument's name, so it words the error.
static int describe_unusable(PyObject* object, const char* prefix, Argument* argument) {
  PyErr_Clear();
  PyObject* name = PyObject_GetAttrString((PyObject*)Py_TYPE(object), "__name__");
  if (!name) return -1;
  const char* text = PyUnicode_AsUTF8AndSize(name, NULL);
  if (text) snprintf(argument->type_name, sizeof argument->type_name, "%s%s", prefix, text);
  Py_DECREF(name);
  argument->kind = ARGUMENT_OTHER;
  // NumPy's, which is no subclass of Python's. The second name is that of NumPy 1.
  if (text && (strcmp(argument->type_name, "bool") == 0 || strcmp(argument->type_name, "bool_") == 0)) {
    argument->kind = ARGUMENT_BOOL;
    argument->integer = PyObject_IsTrue(object) == 1;
  }
  return text ? 0 : -1;
}

static int read_text(PyObject* object, int kind, Argument* argument) {
  Py_ssize_t length;
  argument->kind = kind;
  argument->data = (void*)PyUnicode_AsUTF8AndSize(object, &length);
  if (!argument->data) return -1;
  argument->integer = length;
  return 0;
}

// Python judges a tensor that is not evidently plain. The argument points into its answer, so `kept` holds on to that.
static int read_unusual_tensor(PyObject* object, Argument* argument, PyObject** kept) {
  PyErr_Clear();
  if (!*kept && !(*kept = PyList_New(0))) return -1;
  PyObject* resolved = PyObject_CallFunctionObjArgs(resolve_tensor, object, NULL);
  if (!resolved) return -1;
  int failed = PyList_Append(*kept, resolved);
  Py_DECREF(resolved);
  if (failed) return -1;
  if (PyUnicode_Check(resolved)) return read_text(resolved, ARGUMENT_REFUSED_TENSOR, argument);
  DLTensor tensor;
  if (resolved == Py_None || exchange->borrow_tensor(resolved, &tensor)) {
    return describe_unusable(object, "meta, sparse or nested ", argument);
  }
  describe_tensor(&tensor, argument);
  return 0;
}

static int read_tensor(PyObject* object, Argument* argument, PyObject** kept) {
  DLTensor tensor;
  if (!has_plain_keys(&tensor_fields, object) || exchange->borrow_tensor(object, &tensor) ||
      !fits_storage(&tensor_fields, object, &tensor)) {
    return read_unusual_tensor(object, argument, kept);
  }
  describe_tensor(&tensor, argument);
  return 0;
}

static int read_argument(PyObject* object, Argument* argument, PyObject** kept) {
  if (object == Py_None) {
    argument->kind = ARGUMENT_NONE;
  } else if (PyBool_Check(object)) {
    argument->kind = ARGUMENT_BOOL;
    argument->integer = object == Py_True;
  } else if (!PyLong_CheckExact(object) && PyObject_TypeCheck(object, (PyTypeObject*)tensor_type)) {
    // The first test spares each int a search of its base classes.
    return read_tensor(object, argument, kept);
  } else if (PyIndex_Check(object)) {
    argument->kind = ARGUMENT_INT;
    argument->integer = PyLong_AsLongLong(object);
    if (argument->integer == -1 && PyErr_Occurred()) {
      return describe_unusable(object, PyErr_ExceptionMatches(PyExc_OverflowError) ? "oversized " : "", argument);
    }
  } else if (PyFloat_Check(object)) {
    argument->kind = ARGUMENT_FLOAT;
    argument->real = PyFloat_AsDouble(object);
  } else if (PyUnicode_Check(object)) {
    return read_text(object, ARGUMENT_TEXT, argument);
  } else {
    return describe_unusable(object, "", argument);
  }
  return 0;
}

// Returns -1 if the function raises, and otherwise whether its result is true.
static int ask(PyObject* function) {
  PyObject* answer = PyObject_CallNoArgs(function);
  int truth = answer ? PyObject_IsTrue(answer) : -1;
  Py_XDECREF(answer);
  return truth;
}

static int check_not_traced(void) {
  for (Py_ssize_t i = 0, count = PyTuple_Size(tracing_hints); i < count; i++) {
    int hinted = ask(PyTuple_GetItem(tracing_hints, i));
    if (hinted) return hinted < 0 ? -1 : ask(refuse_tracing);
  }
  return 0;
}

static int fill_frame(PyObject* const* objects, int count, Frame* frame, PyObject** kept) {
  frame->argument_count = count;
  frame->stream = 0;
  frame->message = NULL;
  frame->long_result = NULL;
  bool has_tensor = false, has_stream = false;
  for (int i = 0; i < count; i++) {
    Argument* argument = &frame->arguments[i];
    if (read_argument(objects[i], argument, kept)) return -1;
    if (argument->kind != ARGUMENT_TENSOR) continue;
    has_tensor = true;
    if (!has_stream && argument->device_type == DLPACK_CUDA) {
      void* stream;
      if (exchange->current_stream(DLPACK_CUDA, argument->device_index, &stream)) return -1;
      frame->stream = (uintptr_t)stream;
      has_stream = true;
    }
  }
  // A launch blocks while the GPU's queue is full. If a stalled host is the cause, only a Python thread can end that.
  frame->must_release_gil = has_tensor && PySet_Size(open_transports) > 0;
  return has_tensor ? check_not_traced() : 0;
}

static PyObject* outcome(long status, const Frame* frame) {
  if (status == STATUS_MISSING_RANKS) return PyObject_CallFunction(raise_missing_ranks, "s", frame->message);
  if (status != STATUS_OK) {
    return PyErr_Format(status == STATUS_TYPE_ERROR ? PyExc_TypeError : PyExc_RuntimeError, "%s", frame->message);
  }
  const int64_t* words = frame->long_result ? frame->long_result : frame->result;
  return take_result(&words);
}

static PyObject* call(PyObject* entry, PyObject* const* objects, Py_ssize_t count) {
  if (go_lost) return refuse_after_fork();
  if (count > FRAME_MAX_ARGUMENTS) {
    return PyErr_Format(PyExc_TypeError, "an entry takes at most %d arguments", FRAME_MAX_ARGUMENTS);
  }
  Frame frame;
  PyObject *kept = NULL, *status = NULL;
  if (!fill_frame(objects, count, &frame, &kept)) {
    PyObject* address = PyLong_FromVoidPtr(&frame);
    status = address ? PyObject_CallFunctionObjArgs(entry, address, NULL) : NULL;
    Py_XDECREF(address);
  }
  PyObject* result = status ? outcome(PyLong_AsLong(status), &frame) : NULL;
  Py_XDECREF(status);
  Py_XDECREF(kept);
  free(frame.message);
  free(frame.long_result);
  return result;
}

// A functools.partial would copy the arguments to the heap in every call.
static PyObject* bind(PyObject* module, PyObject* entry) {
  static PyMethodDef method = {"call", (PyCFunction)(void (*)(void))call, METH_FASTCALL, NULL};
  if (!go_started) return PyErr_Format(PyExc_TypeError, "bind() follows start()");
  return PyCFunction_NewEx(&method, entry, NULL);
}

static PyObject* start(PyObject* module, PyObject* arguments) {
  const char* core_path;
  PyObject *type, *capsule, *resolver, *hints, *refuser, *transports, *raiser;
  TensorFields fields;
  if (go_lost) return refuse_after_fork();
  if (!PyArg_ParseTuple(arguments, "sO!O(Kiiiii)OO!OO!O", &core_path, &PyType_Type, &type, &capsule, &fields.plain_keys,
                        &fields.impl_offset, &fields.keys_offset, &fields.storage_offset, &fields.data_offset,
                        &fields.bytes_offset, &resolver, &PyTuple_Type, &hints, &refuser, &PySet_Type, &transports,
                        &raiser)) {
    return NULL;
  }
  exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  if (!exchange) return NULL;
  if (exchange->major_version != DLPACK_MAJOR_VERSION) {
    return PyErr_Format(PyExc_RuntimeError, "PyTorch offers DLPack %u, but moego needs DLPack %d",
                        exchange->major_version, DLPACK_MAJOR_VERSION);
  }
  if (!exchange->borrow_tensor) {
    return PyErr_Format(PyExc_RuntimeError, "this PyTorch cannot lend tensors through DLPack, but moego needs that");
  }
  // Python's own import would bind every symbol at once, and go-nvml leaves NVML's undefined until it is opened.
  if (!dlopen(core_path, RTLD_LAZY | RTLD_LOCAL)) return PyErr_Format(PyExc_ImportError, "%s", dlerror());
  tensor_type = Py_NewRef(type);
  tensor_fields = fields;
  resolve_tensor = Py_NewRef(resolver);
  tracing_hints = Py_NewRef(hints);
  refuse_tracing = Py_NewRef(refuser);
  open_transports = Py_NewRef(transports);
  raise_missing_ranks = Py_NewRef(raiser);
  go_started = true;
  Py_RETURN_NONE;
}

static PyObject* lost_in_fork(PyObject* module, PyObject* unused) { return PyBool_FromLong(go_lost); }

static PyMethodDef methods[] = {
    {"start", start, METH_VARARGS, "Loads the Go library, which starts its runtime."},
    {"bind", bind, METH_O, "Returns a function that calls a Go entry point with a frame of its arguments."},
    {"lost_in_fork", lost_in_fork, METH_NOARGS, "Whether this process was forked after Go had started."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "moego._shim", NULL, -1, methods};

PyMODINIT_FUNC PyInit__shim(void) {
  pthread_atfork(NULL, NULL, after_fork_in_child);
  return PyModule_Create(&definition);
}
