// The result record, which ends every run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace torch_ethosu::corstone {

// The result when the fault is not the job's: a CPU exception, or a file that cannot be moved.
constexpr char kFirmwareFault[] = "firmware fault";

struct Record {
  const char* result;  // "ok", or the cause of the failure.
  const char* detail = "";
  uint64_t cycles = 0;  // Left out if zero.

  bool ok() const { return std::strcmp(result, "ok") == 0; }
};

// Writes result.txt and stops the simulator.
[[noreturn]] void finish(const Record& record);

struct Hex {
  uint32_t value;
};

// A short string. What does not fit is dropped.
class Text {
 public:
  Text& operator<<(const char* text);
  Text& operator<<(uint64_t number);
  Text& operator<<(Hex number);

  const char* c_str() const { return characters_; }
  size_t size() const { return size_; }

 private:
  char characters_[320] = {};
  size_t size_ = 0;
};

}  // namespace torch_ethosu::corstone
