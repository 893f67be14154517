// How the payload reader, the driver's caller and the delegate say what went wrong.
#pragma once

#include <cstdint>

namespace torch_ethosu {

enum class Cause : uint8_t {
  kOk = 0,
  kTruncatedPayload,
  kCorruptPayload,
  kUnsupportedPayload,  // Well formed, but uses a feature that this runtime lacks.
  kMisaligned,
  kWrongNpu,
  kWrongTensorCount,
  kWrongTensorType,
  kWrongInputSize,
  kWrongOutputSize,
  kScratchTooSmall,
  kFastScratchTooSmall,
  kOutOfMemory,
  kNoNpu,
  kNpuFault,
};

// A stable lower-case name, such as "truncated payload".
const char* cause_name(Cause cause);

struct [[nodiscard]] Status {
  Cause cause = Cause::kOk;
  const char* detail = "";  // A string literal.

  bool ok() const { return cause == Cause::kOk; }
};

}  // namespace torch_ethosu
