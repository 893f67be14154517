#include "runtime/driver/emulated_npu.h"

#include "runtime/corstone/board.h"
#include "runtime/corstone/npu.h"

// The emulator's messages need snprintf, which links malloc but does not call it. There is no heap.
extern "C" void* _sbrk(ptrdiff_t) { return reinterpret_cast<void*>(-1); }

namespace torch_ethosu::corstone {

Record run_on_npu(const Payload& payload, const Buffers& buffers, MutableBytes spare) {
  // Static, as the record points into the NPU. The interrupt takes the real way, through the NVIC.
  static emulator::ArenaAllocator allocator(spare.data, spare.size);
  static EmulatedNpu npu(allocator, [](void*) { raise_npu_irq(); }, nullptr);

  fill_with_noise(buffers.scratch);
  fill_with_noise(buffers.fast_scratch);
  Status status = npu.become(payload.stream.config);
  if (status.ok() &&
      ethosu_init(&g_driver, &npu, nullptr, 0, /*secure=*/1, /*privileged=*/1) != 0) {
    status = {Cause::kNoNpu, "the emulated NPU did not come out of reset"};
  }
  if (status.ok()) status = infer(&g_driver, payload, buffers);
  const emulator::Status& job = npu.last_job();
  if (!job.ok()) return {emulator::error_name(job.error), job.message};
  return {cause_name(status.cause), status.detail};
}

}  // namespace torch_ethosu::corstone
