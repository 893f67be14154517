// Turns a failure deep in a kernel into a Status that names the command being executed.
#pragma once

#include <algorithm>
#include <climits>

#include "runtime/emulator/emulator.h"

namespace torch_ethosu::emulator {

class Fault {
 public:
  void enter_command(const char* name, size_t offset) {
    command_ = name;
    offset_ = offset;
  }

  // Records the failure and returns false, so that callers can `return fault.raise(...)`.
  bool raise(Error error, const char* format, ...) __attribute__((format(printf, 3, 4)));

  bool not_modelled(const char* feature) { return raise(Error::kNotModelled, "%s", feature); }
  bool out_of_memory(uint64_t bytes);
  bool reserved(const char* field, uint32_t value) {
    return raise(Error::kInvalidOperand, "%s %d is reserved", field, static_cast<int>(value));
  }

  void withdraw() { status_ = {}; }
  const Status& status() const { return status_; }

 private:
  const char* command_ = "stream";
  size_t offset_ = 0;
  Status status_;
};

// For "%ld": embedded C libraries print neither size_t nor long long.
inline long printable(int64_t value) {
  return static_cast<long>(std::clamp<int64_t>(value, LONG_MIN, LONG_MAX));
}

}  // namespace torch_ethosu::emulator
