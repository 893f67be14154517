// The C API of the adapter: the delegate for ExecuTorch on a host, and a way to run whole methods.
// ExecuTorch has no stable ABI, so adapter.py compiles the adapter against the installed version.
// Functions that return int give 0 on success; otherwise see torch_ethosu_adapter_failure.
#pragma once

#include <executorch/runtime/core/error.h>

#include <string>

#include "runtime/host/torch_ethosu.h"

extern "C" {

// Runs a payload somewhere other than the emulator, and returns 0 on success.
using torch_ethosu_redirect = int (*)(const void* payload, size_t payload_size,
                                      const torch_ethosu_buffer* tensors, size_t tensor_count,
                                      size_t fast_scratch_size);

// Runs a TOSA flatbuffer on its inputs and outputs, and returns 0 on success. Otherwise it writes
// "cause: detail" to `failure`, in at most `capacity` bytes.
using torch_ethosu_run_tosa = int (*)(const void* flatbuffer, size_t size,
                                      const torch_ethosu_buffer* tensors, size_t tensor_count,
                                      char* failure, size_t capacity);

// Dense, with the type and dim order that the method has for it.
struct torch_ethosu_tensor {
  void* data;
  const int32_t* sizes;
  size_t rank;
};

struct torch_ethosu_method;

// "cause: detail" for the last failure on this thread.
TORCH_ETHOSU_API const char* torch_ethosu_adapter_failure();

TORCH_ETHOSU_API int torch_ethosu_adapter_register();

// Registers `TOSABackend`, unless ExecuTorch has one already.
TORCH_ETHOSU_API void torch_ethosu_adapter_register_tosa(torch_ethosu_run_tosa run);

// `pte` must be 16-byte aligned and outlive the method. So must `state`, which unless it is null is
// the second planned arena, shared with other methods. Returns null on failure.
TORCH_ETHOSU_API torch_ethosu_method* torch_ethosu_method_load(const void* pte, size_t pte_size,
                                                               const char* name, void* state);
TORCH_ETHOSU_API void torch_ethosu_method_destroy(torch_ethosu_method* method);

// `inputs` and `outputs` have an entry for each tensor, and skip other values. The outputs last
// until the next call. Delegates go to `redirect`, or if that is null, to the emulator.
TORCH_ETHOSU_API int torch_ethosu_method_execute(torch_ethosu_method* method,
                                                 const torch_ethosu_tensor* inputs,
                                                 torch_ethosu_tensor* outputs,
                                                 torch_ethosu_redirect redirect);

}  // extern "C"

namespace torch_ethosu::adapter {

// Passes between a method's caller and its delegates, around ExecuTorch.
struct ThreadState {
  bool in_own_call = false;  // If not, nobody will ask for `failure`, so it is logged.
  torch_ethosu_redirect redirect = nullptr;
  std::string failure;
};

ThreadState& this_thread();

// Registers cortex_m::quantize_per_tensor and its inverse, unless ExecuTorch has them already.
executorch::runtime::Error register_cortex_m_kernels();

}  // namespace torch_ethosu::adapter
