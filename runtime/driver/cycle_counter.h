// The NPU's cycle counter. The reset before each job turns it off, so start it in
// ethosu_inference_begin and read it in ethosu_inference_end. `npu` is the NPU's base address.
#pragma once

#include "runtime/core/cop.h"
#include "runtime/driver/bus.h"
#include "runtime/driver/registers.h"

namespace torch_ethosu {

inline uint32_t pmu_offset(void* npu) {
  const bool is_u85 = ConfigWord{bus::read(npu, registers::kConfig)}.product() == ConfigWord::kU85;
  return is_u85 ? registers::kU85Pmu : registers::kU55Pmu;
}

// Counts from zero, and only while the NPU is active.
inline void start_cycle_counter(void* npu) {
  constexpr uint32_t kEnable = 1 << 0, kResetCycles = 1 << 2, kCycleCounter = 1u << 31;
  constexpr uint32_t kActiveEvent = 35, kIdleEvent = 32;
  const uint32_t pmu = pmu_offset(npu);
  bus::write(npu, pmu + registers::kPmuControl, kEnable | kResetCycles);
  bus::write(npu, pmu + registers::kPmuCycleEvents, kActiveEvent | kIdleEvent << 16);
  bus::write(npu, pmu + registers::kPmuEnableCounters, kCycleCounter);
}

inline uint64_t read_cycle_counter(void* npu) {
  const uint32_t cycles = pmu_offset(npu) + registers::kPmuCycles;
  return bus::read(npu, cycles) | uint64_t{bus::read(npu, cycles + 4) & 0xffff} << 32;
}

}  // namespace torch_ethosu
