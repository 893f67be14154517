// The delegate's platform in firmware: whichever NPU the application gave to ethosu_init.

#include <executorch/runtime/platform/log.h>

#include "runtime/delegate/platform.h"
#include "runtime/driver/ethosu_driver.h"

using torch_ethosu::delegate::register_backend;

extern "C" {

// Firmware for dedicated-SRAM programs defines these, as it does for ExecuTorch's own delegate, or
// else gives the memory to ethosu_init.
[[gnu::weak]] unsigned char* ethosu_fast_scratch = nullptr;
[[gnu::weak]] size_t ethosu_fast_scratch_size = 0;

// Arm's driver defines this when it is built for several kinds of NPU at once.
[[gnu::weak]] ethosu_driver* ethosu_reserve_driver_ex(uint32_t /*product*/,
                                                      uint32_t /*log2_macs*/) {
  return ethosu_reserve_driver();
}

// Arm's driver lacks this, as its ports are fixed when it is built.
[[gnu::weak]] void ethosu_set_memory_mode(ethosu_driver*, ethosu_memory_mode) {}

// Nothing calls into this file by name, so the CMake target makes the linker ask for this symbol.
extern const bool torch_ethosu_delegate_registered;
const bool torch_ethosu_delegate_registered = register_backend() == executorch::runtime::Error::Ok;

}  // extern "C"

namespace torch_ethosu::delegate::platform {

Status open(Program&) { return {}; }

Status run(const Program& program, MutableBytes scratch, Observer observer) {
  MutableBytes fast_scratch{ethosu_fast_scratch, ethosu_fast_scratch_size};
  if (program.fast_scratch_size != kUnknownSize) {
    // An NPU checks no bounds. With a null pointer, the driver checks its own fast memory.
    if (fast_scratch.data != nullptr && program.fast_scratch_size > fast_scratch.size) {
      return {Cause::kFastScratchTooSmall, "the program needs a larger ethosu_fast_scratch"};
    }
    fast_scratch.size = program.fast_scratch_size;
  }
  const ConfigWord config = program.payload.stream.config;
  ethosu_driver* const driver = ethosu_reserve_driver_ex(config.product(), config.log2_macs());
  if (driver == nullptr) return {Cause::kNoNpu, "call ethosu_init first"};
  if (program.memory_mode != ETHOSU_DEFAULT_MEMORY_MODE) {
    ethosu_set_memory_mode(driver, program.memory_mode);
  }
  const Buffers buffers{program.tensors, program.payload.tensor_count(), scratch, fast_scratch};
  const Status status = infer(driver, program.payload, buffers, observer);
  ethosu_release_driver(driver);
  return status;
}

void close(Program&) {}

void report([[maybe_unused]] Status failure) {
  ET_LOG(Error, "EthosUBackend: %s: %s", cause_name(failure.cause), failure.detail);
}

}  // namespace torch_ethosu::delegate::platform
