// All that the driver does to the outside world. Link mmio_bus.cpp for an NPU, or emulated_npu.cpp.
// `npu` is the base address that ethosu_init was given.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torch_ethosu::bus {

uint32_t read(void* npu, uint32_t offset);
void write(void* npu, uint32_t offset, uint32_t value);

// An NPU has no register for this and checks no bounds. The emulator does.
void declare_region_size(void* npu, int region, size_t size);

// `sleep` may return early, and does not wait if `wake` was called since it last returned.
void sleep();
void wake();

}  // namespace torch_ethosu::bus
