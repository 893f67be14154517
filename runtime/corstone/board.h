// What differs between the Corstone-300 and -320, beyond their link maps.
#pragma once

#include <cstdint>

#include "runtime/driver/ethosu_driver.h"

// From sections.ld.
extern "C" uint8_t sram_begin[], sram_end[], ddr_begin[], ddr_unused[], ddr_end[];

namespace torch_ethosu::corstone {

#if CORSTONE == 300
constexpr uintptr_t kNpuAddress = 0x58102000;
constexpr uint32_t kNpuIrq = 56;
#elif CORSTONE == 320
constexpr uintptr_t kNpuAddress = 0x50004000;
constexpr uint32_t kNpuIrq = 16;
#else
#error "Define CORSTONE as 300 or 320"
#endif

inline volatile uint32_t& system_register(uintptr_t address) {
  return *reinterpret_cast<volatile uint32_t*>(address);
}

inline void set_npu_bit(uintptr_t nvic_bank) {
  system_register(nvic_bank + kNpuIrq / 32 * 4) = 1u << kNpuIrq % 32;
  asm volatile("dsb\nisb" ::: "memory");
}

inline void enable_npu_irq() { set_npu_bit(0xe000e100); }
inline void raise_npu_irq() { set_npu_bit(0xe000e200); }

// The interrupt vector needs to find it.
inline ethosu_driver g_driver;

[[noreturn]] void run_job();

}  // namespace torch_ethosu::corstone
