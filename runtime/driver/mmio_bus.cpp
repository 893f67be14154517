#include <atomic>

#include "runtime/driver/bus.h"

namespace torch_ethosu::bus {

uint32_t read(void* npu, uint32_t offset) {
  const uint32_t value = static_cast<volatile uint32_t*>(npu)[offset / 4];
  std::atomic_thread_fence(std::memory_order_seq_cst);  // Outputs are read only after STATUS.
  return value;
}

void write(void* npu, uint32_t offset, uint32_t value) {
  std::atomic_thread_fence(std::memory_order_seq_cst);  // Inputs are in memory before the start.
  static_cast<volatile uint32_t*>(npu)[offset / 4] = value;
}

void declare_region_size(void*, int, size_t) {}

#if defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M'
void sleep() { asm volatile("wfe" ::: "memory"); }
void wake() { asm volatile("dsb\nsev" ::: "memory"); }
#else
void sleep() {}
void wake() {}
#endif

}  // namespace torch_ethosu::bus
