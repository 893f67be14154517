// Runs one delegate's payload on files in the simulator's working folder.
//
// Reads   payload.bin            a vela_bin_stream
//         input0.bin, ...        raw bytes
//         fast_scratch_size.bin  optional; one little-endian 32-bit word
// Writes  output0.bin, ...       raw bytes
//         result.txt             last; lines "result=", "detail=", perhaps "cycles=", then "end"

#include "runtime/core/inference.h"
#include "runtime/corstone/board.h"
#include "runtime/corstone/job.h"
#include "runtime/corstone/npu.h"

namespace torch_ethosu::corstone {
namespace {

// More than any of Arm's dedicated-SRAM systems has.
constexpr uint32_t kDefaultFastScratchSize = 1 << 20;

uint32_t fast_scratch_size(const Payload& payload) {
  constexpr char kName[] = "fast_scratch_size.bin";
  if (exists(kName)) return load_word(kName);
  return payload.stream.config.product() == ConfigWord::kU55 ? 0 : kDefaultFastScratchSize;
}

}  // namespace

void run_payload_job() {
  Arena ddr(ddr_unused, ddr_end);
  const MutableBytes file = load("payload.bin", ddr);
  Payload payload;
  if (const Status status = read_payload({file.data, file.size}, payload); !status.ok()) {
    finish({cause_name(status.cause), status.detail});
  }

  const Scratch scratch = place_scratch(payload.scratch_size, fast_scratch_size(payload), ddr);
  const size_t count = payload.tensor_count(), input_count = payload.inputs.size();
  auto* const tensors =
      reinterpret_cast<MutableBytes*>(ddr.take(count * sizeof(MutableBytes)).data);
  for (size_t i = 0; i < count; ++i) {
    tensors[i] = i < input_count ? load(numbered("input", i).c_str(), ddr)
                                 : ddr.take(payload.tensor(i).size);
  }

  Status status = start_npu(payload.stream.config, ddr.take(ddr.left()));
  begin_call(scratch);
  if (status.ok()) status = infer(&g_driver, payload, {tensors, count, scratch.main, scratch.fast});
  for (size_t i = input_count; i < count && status.ok(); ++i) {
    save(numbered("output", i - input_count).c_str(), tensors[i]);
  }
  finish(record_of(status));
}

}  // namespace torch_ethosu::corstone
