// What sits behind the driver: real_npu.cpp on an FVP or a board, emulated_npu.cpp on QEMU.
#pragma once

#include "runtime/core/cop.h"
#include "runtime/core/status.h"
#include "runtime/corstone/job.h"
#include "runtime/corstone/record.h"

namespace torch_ethosu::corstone {

// Initialises the driver. The emulator becomes the NPU of `config`, and works in `spare`.
Status start_npu(ConfigWord config, MutableBytes spare);

// Starts the cycle count afresh. With the emulator, also fills the scratch with noise.
void begin_call(const Scratch& scratch);

// Adds what the NPU knows to a status: the cycles since begin_call, or the emulator's fault.
Record record_of(Status status);

}  // namespace torch_ethosu::corstone
