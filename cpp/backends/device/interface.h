// The C interface between the core and a device plugin.
//
// Only C types cross it, so the two sides may use different C++ ABIs. A plugin exports one symbol,
// graphkiln_device_plugin. Any change to this file raises GK_INTERFACE_VERSION and is mirrored in
// graphkiln/devices/plugin.py.
#pragma once

// NOLINTBEGIN(modernize-*,readability-identifier-naming,performance-enum-size): this is C
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { GK_INTERFACE_VERSION = 2 };

// Null on success; otherwise a message, valid until this thread next calls the plugin.
typedef const char* gk_error;

typedef struct gk_queue gk_queue;          // a device and one stream on it; one thread at a time
typedef struct gk_call gk_call;            // an operator prepared for fixed shapes and strides
typedef struct gk_recording gk_recording;  // captured work that can be replayed

enum { GK_ABSENT, GK_TENSOR, GK_INTEGER, GK_REAL, GK_INTEGERS, GK_TEXT };
enum { GK_UPLOAD, GK_DOWNLOAD, GK_ON_DEVICE };

// One argument of an operator. Arguments come in InfiniOps' order, with the results last.
typedef struct gk_argument {
  int32_t kind;
  int32_t dtype;           // GK_TENSOR: ONNX's number for the element type
  int64_t integer;         // GK_INTEGER: the value. GK_TENSOR, GK_INTEGERS: the length of `values`
  double real;             // GK_REAL
  const int64_t* values;   // GK_TENSOR: the shape. GK_INTEGERS: the list
  const int64_t* strides;  // GK_TENSOR: in elements
  const char* text;        // GK_TEXT
} gk_argument;

typedef struct gk_plugin {
  uint32_t version;   // first in every version of this structure
  const char* kinds;  // the kinds of device that `open` knows, separated by spaces

  gk_error (*count)(const char* kind, int32_t* devices);
  gk_error (*open)(const char* kind, int32_t index, gk_queue** queue);
  void (*close)(gk_queue* queue);

  // The host may offset a device address, but never read or write through it.
  gk_error (*allocate)(gk_queue* queue, size_t bytes, void** address);
  void (*release)(gk_queue* queue, void* address);
  // Follows the queued work. An upload or a download has finished when this returns.
  gk_error (*copy)(gk_queue* queue, int32_t direction, void* to, const void* from, size_t bytes);
  gk_error (*wait)(gk_queue* queue);
  // Waits for every stream of the device, since some operators ignore the queue's.
  gk_error (*drain)(gk_queue* queue);

  // Bit n is set if the operator has an implementation in slot n for this device.
  uint32_t (*slots)(gk_queue* queue, const char* name);
  // `addresses` has one entry per tensor argument. A slot, type or shape that the operator does not
  // take may end the process, in either function: pass only what a trial has shown to work.
  gk_error (*prepare)(gk_queue* queue, const char* name, int32_t slot, const gk_argument* arguments,
                      size_t count, void* const* addresses, gk_call** call);
  gk_error (*launch)(gk_queue* queue, gk_call* call, void* const* addresses);
  void (*discard)(gk_queue* queue, gk_call* call);

  // Between these two, launches and on-device copies are recorded and not run.
  // `begin_recording` fails on a device that cannot do so. Until the end, other queues of the
  // device may only copy, wait and replay. A recording is good until a call on its queue is first
  // launched.
  gk_error (*begin_recording)(gk_queue* queue);
  gk_error (*end_recording)(gk_queue* queue, gk_recording** recording);
  gk_error (*replay)(gk_queue* queue, gk_recording* recording);
  void (*forget)(gk_queue* queue, gk_recording* recording);
} gk_plugin;

__attribute__((visibility("default"))) const gk_plugin* graphkiln_device_plugin(void);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*,readability-identifier-naming,performance-enum-size)
