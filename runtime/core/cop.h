// Reads COP1 and COP2, the containers in which Vela hands a command stream to the driver.
#pragma once

#include "runtime/core/bytes.h"
#include "runtime/core/status.h"

namespace torch_ethosu {

// The CONFIG register, or what a stream expects of it.
struct ConfigWord {
  static constexpr uint32_t kU55 = 0, kU65 = 1, kU85 = 2;

  uint32_t bits = 0;

  uint32_t product() const { return bits >> 28; }
  uint32_t log2_macs() const { return bits & 0xf; }
};

struct CommandStream {
  ConfigWord config;
  uint32_t id = 0;  // What the stream expects of the ID register.
  Bytes commands;   // Whole words, at least one, inside the container.
};

Status read_cop(Bytes container, CommandStream& stream);

}  // namespace torch_ethosu
