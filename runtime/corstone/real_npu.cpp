#include "runtime/corstone/board.h"
#include "runtime/corstone/npu.h"
#include "runtime/driver/cycle_counter.h"

namespace torch_ethosu::corstone {
namespace {

void* const kRegisters = reinterpret_cast<void*>(kNpuAddress);

uint64_t g_cycles = 0;
bool g_is_u55 = false;

}  // namespace

Status start_npu(ConfigWord config, MutableBytes /*spare*/) {
  if (ethosu_init(&g_driver, kRegisters, nullptr, 0, /*secure=*/1, /*privileged=*/1) != 0) {
    return {Cause::kNoNpu, "none answers at this board's address"};
  }
  g_is_u55 = config.product() == ConfigWord::kU55;
  return {};
}

void begin_call(const Scratch&) { g_cycles = 0; }

Record record_of(Status status) { return {cause_name(status.cause), status.detail, g_cycles}; }

extern "C" {

void ethosu_inference_begin(ethosu_driver*, void*) { start_cycle_counter(kRegisters); }
void ethosu_inference_end(ethosu_driver*, void*) { g_cycles += read_cycle_counter(kRegisters); }

// Each region goes through the port for the memory that it is in, except that the U55 cannot write
// through its external port.
unsigned int ethosu_config_select(uint64_t address, int index) {
  const bool in_ddr = address >= reinterpret_cast<uintptr_t>(ddr_begin);
  const bool is_written = index > 0;
  return in_ddr && !(g_is_u55 && is_written) ? 3 : 0;
}

}  // extern "C"
}  // namespace torch_ethosu::corstone
