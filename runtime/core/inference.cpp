#include "runtime/core/inference.h"

#include <climits>
#include <cstring>

#include "runtime/driver/ethosu_driver.h"

namespace torch_ethosu {
namespace {

constexpr size_t kFastRegion = 2;
// Arm's driver would run a job with a null region 2. A driver with fast memory replaces this
// address, and any other refuses it as misaligned.
constexpr uint64_t kAskForFastMemory = 1;

// Arm's driver returns -1 whatever the cause; ours says more.
Status from_driver(int result) {
  switch (result) {
    case 0:
      return {};
    case ETHOSU_ERROR_COMMAND_DATA:
      return {Cause::kCorruptPayload, "the driver cannot read the command data"};
    case ETHOSU_ERROR_WRONG_NPU:
      return {Cause::kWrongNpu, "the stream was compiled for another NPU"};
    case ETHOSU_ERROR_ALIGNMENT:
      return {Cause::kMisaligned, "the payload and scratch must be 16-byte aligned"};
    case ETHOSU_ERROR_FAST_MEMORY:
      return {Cause::kFastScratchTooSmall, "ethosu_init was given too little"};
    case ETHOSU_ERROR_RESET:
      return {Cause::kNoNpu, "the NPU did not come out of reset"};
    case ETHOSU_ERROR_BUS_SETTINGS:
      return {Cause::kNoNpu, "ethosu_bus_configure set a value that this NPU lacks"};
    case ETHOSU_ERROR_BUS:
      return {Cause::kNpuFault, "bus error"};
    case ETHOSU_ERROR_COMMAND:
      return {Cause::kNpuFault, "invalid command stream"};
    default:
      return {Cause::kNpuFault, "the driver reported a failure"};
  }
}

Status check(const Payload& payload, const Buffers& buffers) {
  if (buffers.tensor_count != payload.tensor_count()) {
    return {Cause::kWrongTensorCount, "the stream has another number of inputs and outputs"};
  }
  for (size_t i = 0; i < buffers.tensor_count; ++i) {
    if (buffers.tensors[i].size != payload.tensor(i).size) {
      return {i < payload.inputs.size() ? Cause::kWrongInputSize : Cause::kWrongOutputSize,
              "the stream has another number of bytes for it"};
    }
  }
  if (buffers.scratch.size < payload.scratch_size) {
    return {Cause::kScratchTooSmall, "the payload's scratch_size is larger"};
  }
  return {};
}

}  // namespace

Status invoke(ethosu_driver* driver, Bytes command_data, const Bytes* regions,
              size_t region_count) {
  if (region_count > ETHOSU_REGION_COUNT || command_data.size > INT_MAX) {
    return {Cause::kUnsupportedPayload, "too many regions or commands"};
  }
  uint64_t bases[ETHOSU_REGION_COUNT] = {};
  size_t sizes[ETHOSU_REGION_COUNT] = {};
  for (size_t i = 0; i < region_count; ++i) {
    bases[i] = reinterpret_cast<uintptr_t>(regions[i].data);
    sizes[i] = regions[i].size;
  }
  if (bases[kFastRegion] == 0 && sizes[kFastRegion] != 0) bases[kFastRegion] = kAskForFastMemory;
  const int result =
      ethosu_invoke_v3(driver, command_data.data, static_cast<int>(command_data.size), bases, sizes,
                       static_cast<int>(region_count), nullptr);
  const bool may_be_alignment = result == ETHOSU_ERROR_ALIGNMENT || result == ETHOSU_ERROR;
  if (may_be_alignment && bases[kFastRegion] == kAskForFastMemory) {
    return {Cause::kFastScratchTooSmall,
            "define ethosu_fast_scratch, or give ethosu_init enough fast memory"};
  }
  return from_driver(result);
}

Status infer(ethosu_driver* driver, const Payload& payload, const Buffers& buffers,
             Observer observer) {
  if (Status status = check(payload, buffers); !status.ok()) return status;
  uint8_t* const scratch = buffers.scratch.data;
  const size_t input_count = payload.inputs.size();
  observer.enter("ethosu.copy_inputs");
  for (size_t i = 0; i < input_count; ++i) {
    const MutableBytes& input = buffers.tensors[i];
    std::memcpy(scratch + payload.inputs[i].offset, input.data, input.size);
  }
  const Bytes regions[] = {payload.weights,
                           {scratch, payload.scratch_size},
                           {buffers.fast_scratch.data, buffers.fast_scratch.size}};
  observer.enter("ethosu.npu");
  const Status status = invoke(driver, payload.command_data, regions, 3);
  if (status.ok()) {
    observer.enter("ethosu.copy_outputs");
    for (size_t i = 0; i < payload.outputs.size(); ++i) {
      const MutableBytes& output = buffers.tensors[input_count + i];
      std::memcpy(output.data, scratch + payload.outputs[i].offset, output.size);
    }
  }
  observer.enter(nullptr);
  return status;
}

}  // namespace torch_ethosu
