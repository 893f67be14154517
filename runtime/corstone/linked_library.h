// How the firmware, which is built once, calls the generated library that it is linked with.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
  void* data;
  size_t size;
} LinkedTensor;

// The functions return the library's status.
typedef struct {
  size_t input_count, output_count;
  void (*list)(LinkedTensor* tensors);  // The inputs, then the outputs. Call it after `init`.
  int (*run)(void);
} LinkedMethod;

typedef struct {
  uint32_t npu_config;
  size_t arena_size, fast_scratch_size, state_size, method_count;
  const LinkedMethod* methods;
  int (*init)(void* arena, void* fast_scratch, void* state);
  int (*self_test)(void);  // Null if the library has none.
  // Returns a cause for the result record, or null if the driver failed.
  const char* (*cause)(int status);
  const int* driver_result;
} LinkedLibrary;
