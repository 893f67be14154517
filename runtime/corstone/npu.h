// What sits behind the driver: real_npu.cpp on an FVP or a board, emulated_npu.cpp on QEMU.
#pragma once

#include "runtime/core/inference.h"
#include "runtime/corstone/record.h"

namespace torch_ethosu::corstone {

// Runs the payload. `spare` is the DDR that the job left over.
Record run_on_npu(const Payload& payload, const Buffers& buffers, MutableBytes spare);

}  // namespace torch_ethosu::corstone
