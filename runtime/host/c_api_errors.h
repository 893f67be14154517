// How the functions of the C API report a failure.
#pragma once

#include "runtime/core/status.h"

namespace torch_ethosu {

// Keeps "cause: detail" for torch_ethosu_last_error, and returns -1.
int fail(const char* cause, const char* detail);

inline int finish(Status status) {
  return status.ok() ? 0 : fail(cause_name(status.cause), status.detail);
}

}  // namespace torch_ethosu
