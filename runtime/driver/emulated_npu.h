// The NPU's control registers, in front of the emulator. Give its address to ethosu_init.
#pragma once

#include "runtime/core/bytes.h"
#include "runtime/core/cop.h"
#include "runtime/driver/registers.h"
#include "runtime/emulator/emulator.h"

namespace torch_ethosu {

// A job runs to its end inside the write that starts it, and then raises the interrupt.
// Region 0 holds constants, and is read-only as flash would be.
class EmulatedNpu {
 public:
  using Interrupt = void (*)(void* context);

  // Starts as an Ethos-U55-128.
  EmulatedNpu(emulator::Allocator& allocator, Interrupt interrupt, void* context,
              const emulator::Limits& limits = {});

  // Turns into the NPU with this product and MAC count. Fails if there is no such NPU.
  Status become(ConfigWord wanted);

  uint32_t read(uint32_t offset) const;
  void write(uint32_t offset, uint32_t value);
  void set_region_size(int region, size_t size) { region_sizes_[region] = size; }

  // What the STATUS register has no room for: why the last job failed. A reset keeps it.
  const emulator::Status& last_job() const { return last_job_; }

 private:
  uint32_t& at(uint32_t offset) { return words_[offset / 4]; }
  uint8_t* address_at(uint32_t offset) const;
  void reset(uint32_t protection);
  void run();

  emulator::Emulator emulator_;
  Interrupt interrupt_;
  void* context_;
  uint32_t words_[registers::kControlEnd / 4] = {};
  size_t region_sizes_[emulator::kMaxRegions] = {};
  emulator::Status last_job_;
};

// A board's scratch holds leftovers. Noise shows up a stream that relies on zeros.
void fill_with_noise(MutableBytes memory);

}  // namespace torch_ethosu
