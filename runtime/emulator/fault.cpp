#include "runtime/emulator/fault.h"

#include <cstdarg>
#include <cstdio>

namespace torch_ethosu::emulator {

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
    case Error::kHazard:
      return "hazard";
  }
  return "unknown error";
}

bool Fault::raise(Error error, const char* format, ...) {
  status_.error = error;
  status_.offset = offset_;
  const int prefix =
      std::snprintf(status_.message, sizeof status_.message, "%s at byte %ld: %s: ", command_,
                    printable(offset_), error_name(error));
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(status_.message + prefix, sizeof status_.message - prefix, format, arguments);
  va_end(arguments);
  return false;
}

bool Fault::out_of_memory(uint64_t bytes) {
  return raise(Error::kOutOfMemory, "the allocator refused %ld bytes of working memory",
               printable(std::min<uint64_t>(bytes, INT64_MAX)));
}

}  // namespace torch_ethosu::emulator
