#include "runtime/emulator/emulator.h"

#include <cstdio>

namespace torch_ethosu::emulator {

NpuConfig NpuConfig::from_config_word(uint32_t word) {
  return {static_cast<Product>(word >> 28), uint32_t{1} << (word & 15)};
}

bool NpuConfig::valid() const {
  if ((macs & (macs - 1)) != 0) return false;
  switch (product) {
    case Product::kU55:
      return macs >= 32 && macs <= 256;
    case Product::kU65:
      return macs >= 256 && macs <= 512;
    case Product::kU85:
      return macs >= 128 && macs <= 2048;
  }
  return false;
}

const char* error_name(Error error) {
  switch (error) {
    case Error::kOk:
      return "ok";
    case Error::kUnknownNpu:
      return "unknown NPU";
    case Error::kTruncatedStream:
      return "truncated stream";
    case Error::kUnknownCommand:
      return "unknown command";
    case Error::kInvalidOperand:
      return "invalid operand";
    case Error::kNotModelled:
      return "not modelled";
    case Error::kOutOfBounds:
      return "out of bounds";
    case Error::kReadOnlyRegion:
      return "read-only region";
    case Error::kCorruptWeights:
      return "corrupt weights";
    case Error::kBadBranch:
      return "bad branch";
    case Error::kLimitReached:
      return "limit reached";
    case Error::kOutOfMemory:
      return "out of memory";
  }
  return "unknown error";
}

Emulator::Emulator(Allocator& allocator, const Limits& limits)
    : allocator_(allocator), limits_(limits) {}

Emulator::~Emulator() = default;

Status Emulator::run(const NpuConfig& npu, const void*, size_t, const Region*, size_t) {
  Status status;
  status.error = npu.valid() ? Error::kNotModelled : Error::kUnknownNpu;
  std::snprintf(status.message, sizeof status.message, "%s", error_name(status.error));
  return status;
}

}  // namespace torch_ethosu::emulator
