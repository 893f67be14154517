// What the delegate needs from the machine. board.cpp provides it in firmware, and
// host/executorch_platform.cpp on a host.
#pragma once

#include <executorch/runtime/core/error.h>

#include "runtime/core/inference.h"
#include "runtime/core/payload.h"
#include "runtime/driver/ethosu_driver.h"

namespace torch_ethosu::delegate {

// The program has no `fast_scratch_size` compile spec.
constexpr size_t kUnknownSize = SIZE_MAX;

// One delegate call of a loaded program.
struct Program {
  Payload payload;
  size_t fast_scratch_size = kUnknownSize;
  ethosu_memory_mode memory_mode = ETHOSU_DEFAULT_MEMORY_MODE;  // If no compile spec records it.
  MutableBytes* tensors = nullptr;  // `payload.tensor_count()` of them, set for each run.
  void* npu = nullptr;              // The platform's own.
};

// The platform calls this once.
executorch::runtime::Error register_backend();

namespace platform {

Status open(Program& program);
Status run(const Program& program, MutableBytes scratch, Observer observer);
void close(Program& program);

// ExecuTorch passes on only an error code, so this is how the cause reaches the user.
void report(Status failure);

}  // namespace platform
}  // namespace torch_ethosu::delegate
