#include "runtime/core/status.h"

namespace torch_ethosu {

const char* cause_name(Cause cause) {
  switch (cause) {
    case Cause::kOk:
      return "ok";
    case Cause::kTruncatedPayload:
      return "truncated payload";
    case Cause::kCorruptPayload:
      return "corrupt payload";
    case Cause::kUnsupportedPayload:
      return "unsupported payload";
    case Cause::kMisaligned:
      return "misaligned memory";
    case Cause::kWrongNpu:
      return "wrong NPU";
    case Cause::kWrongTensorCount:
      return "wrong tensor count";
    case Cause::kWrongTensorType:
      return "wrong tensor type";
    case Cause::kWrongInputSize:
      return "wrong input size";
    case Cause::kWrongOutputSize:
      return "wrong output size";
    case Cause::kScratchTooSmall:
      return "scratch too small";
    case Cause::kFastScratchTooSmall:
      return "fast scratch too small";
    case Cause::kOutOfMemory:
      return "out of memory";
    case Cause::kNoNpu:
      return "no NPU";
    case Cause::kNpuFault:
      return "NPU fault";
  }
  return "unknown";
}

}  // namespace torch_ethosu
