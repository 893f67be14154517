// The firmware's two jobs, and the memory and files that both use. A failure ends the run.
#pragma once

#include "runtime/core/bytes.h"
#include "runtime/core/status.h"
#include "runtime/corstone/linked_library.h"
#include "runtime/corstone/record.h"

namespace torch_ethosu::corstone {

[[noreturn]] void run_payload_job();
[[noreturn]] void run_library_job(const LinkedLibrary& library);

class Arena {
 public:
  Arena(uint8_t* begin, uint8_t* end) : next_(begin), end_(end) {}

  size_t left() const { return end_ - next_; }

  // Returns memory that is aligned for the NPU.
  MutableBytes take(size_t size, Cause failure = Cause::kOutOfMemory);

 private:
  uint8_t* next_;
  uint8_t* end_;
};

struct Scratch {
  MutableBytes main, fast;
};

// Puts each in SRAM if it fits, and otherwise in DDR.
Scratch place_scratch(size_t size, size_t fast_size, Arena& ddr);

// Returns a name such as "input0.bin".
Text numbered(const char* stem, size_t index);

bool exists(const char* name);
MutableBytes load(const char* name, Arena& arena);
// The file must have exactly this size.
void load_into(const char* name, MutableBytes memory);
uint32_t load_word(const char* name);
void save(const char* name, MutableBytes memory);

}  // namespace torch_ethosu::corstone
