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
  uint32_t npu_config;
  size_t arena_size, fast_scratch_size, state_size, input_count, output_count;
  // Also fills `tensors` with the inputs, then the outputs.
  int (*init)(void* arena, void* fast_scratch, void* state, LinkedTensor* tensors);
  int (*run)(void);
  int (*self_test)(void);  // Null if the library has none.
  // Returns a cause for the result record, or null if the driver failed.
  const char* (*cause)(int status);
  const int* driver_result;
} LinkedLibrary;
