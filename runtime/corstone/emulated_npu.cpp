#include "runtime/driver/emulated_npu.h"

#include "runtime/corstone/board.h"
#include "runtime/corstone/npu.h"

// The emulator's messages need snprintf, which links malloc but does not call it. There is no heap.
extern "C" void* _sbrk(ptrdiff_t) { return reinterpret_cast<void*>(-1); }

namespace torch_ethosu::corstone {
namespace {

const EmulatedNpu* g_npu = nullptr;

}  // namespace

Status start_npu(ConfigWord config, MutableBytes spare) {
  static emulator::ArenaAllocator allocator(spare.data, spare.size);
  // The interrupt takes the real way, through the NVIC.
  static EmulatedNpu npu(allocator, [](void*) { raise_npu_irq(); }, nullptr);
  g_npu = &npu;
  if (const Status status = npu.become(config); !status.ok()) return status;
  if (ethosu_init(&g_driver, &npu, nullptr, 0, /*secure=*/1, /*privileged=*/1) != 0) {
    return {Cause::kNoNpu, "the emulated NPU did not come out of reset"};
  }
  return {};
}

void begin_call(const Scratch& scratch) {
  fill_with_noise(scratch.main);
  fill_with_noise(scratch.fast);
}

Record record_of(Status status) {
  const emulator::Status& job = g_npu->last_job();
  if (!job.ok()) return {emulator::error_name(job.error), job.message};
  return {cause_name(status.cause), status.detail};
}

}  // namespace torch_ethosu::corstone
