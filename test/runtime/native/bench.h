// The driver in front of an emulated NPU, wired up as an application would wire a real one.
#pragma once

#include "runtime/driver/emulated_npu.h"
#include "runtime/driver/ethosu_driver.h"

struct Bench {
  explicit Bench(uint32_t config, const void* fast_memory = nullptr, size_t fast_size = 0) {
    ready =
        npu.become({config}).ok() && ethosu_init(&driver, &npu, fast_memory, fast_size, 1, 1) == 0;
  }
  ~Bench() { ethosu_deinit(&driver); }

  static void interrupt(void* driver) { ethosu_irq_handler(static_cast<ethosu_driver*>(driver)); }

  torch_ethosu::emulator::HeapAllocator allocator;
  ethosu_driver driver;
  torch_ethosu::EmulatedNpu npu{allocator, interrupt, &driver};
  bool ready;
};
