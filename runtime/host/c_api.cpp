#include <algorithm>
#include <cstdio>
#include <new>
#include <vector>

#include "runtime/core/inference.h"
#include "runtime/core/payload.h"
#include "runtime/driver/emulated_npu.h"
#include "runtime/driver/ethosu_driver.h"
#include "runtime/host/c_api_errors.h"
#include "runtime/host/torch_ethosu.h"

using namespace torch_ethosu;

struct torch_ethosu_npu {
  explicit torch_ethosu_npu(uint32_t config) : fixed_config{config} {
    ethosu_init(&driver, &device, nullptr, 0, /*secure=*/1, /*privileged=*/1);
  }
  ~torch_ethosu_npu() { ethosu_deinit(&driver); }

  static void interrupt(void* driver) { ethosu_irq_handler(static_cast<ethosu_driver*>(driver)); }

  Status prepare_for(const CommandStream& stream) {
    return device.become(fixed_config.bits != 0 ? fixed_config : stream.config);
  }

  const ConfigWord fixed_config;
  Observer observer;
  emulator::HeapAllocator allocator;
  ethosu_driver driver = {};
  EmulatedNpu device{allocator, interrupt, &driver};
};

namespace {

thread_local char t_last_error[256];

// The emulator knows more about a fault than the driver can read from the registers.
int finish_run(Status status, const torch_ethosu_npu& npu) {
  const emulator::Status& job = npu.device.last_job();
  if (status.cause != Cause::kNpuFault || job.ok()) return finish(status);
  return fail(emulator::error_name(job.error), job.message);
}

Bytes view(const void* data, size_t size) { return {static_cast<const uint8_t*>(data), size}; }

MutableBytes view(torch_ethosu_buffer buffer) {
  return {static_cast<uint8_t*>(buffer.data), buffer.size};
}

// One per thread, as a board has one for all its delegates.
MutableBytes noisy_fast_scratch(size_t size) {
  struct alignas(kNpuAlignment) Line {
    uint8_t bytes[kNpuAlignment];
  };
  constexpr size_t kWhenUnknown = 16 << 20;
  // Filling all of that for each run would outlast a small model. Arm's systems have less.
  constexpr size_t kRefilledWhenUnknown = 512 << 10;
  thread_local std::vector<Line> lines;

  const bool known = size != TORCH_ETHOSU_UNKNOWN_SIZE;
  if (!known) size = kWhenUnknown;
  size_t noisy = known ? size : kRefilledWhenUnknown;
  if (lines.size() <= size / sizeof(Line)) {
    lines.resize(size / sizeof(Line) + 1);
    noisy = size;
  }
  auto* const data = reinterpret_cast<uint8_t*>(lines.data());
  fill_with_noise({data, noisy});
  return {data, size};
}

}  // namespace

int torch_ethosu::fail(const char* cause, const char* detail) {
  std::snprintf(t_last_error, sizeof t_last_error, "%s: %s", cause, detail);
  return -1;
}

const char* torch_ethosu_last_error() { return t_last_error; }

int torch_ethosu_read_payload(const void* bytes, size_t size, torch_ethosu_payload_info* info,
                              torch_ethosu_tensor_info* tensors, size_t capacity) {
  Payload payload;
  if (Status status = read_payload(view(bytes, size), payload); !status.ok()) return finish(status);
  *info = {payload.stream.config.bits,
           static_cast<uint32_t>(payload.command_data.size),
           static_cast<uint32_t>(payload.weights.size),
           payload.scratch_size,
           static_cast<uint32_t>(payload.inputs.size()),
           static_cast<uint32_t>(payload.outputs.size())};
  for (size_t i = 0; i < std::min(capacity, payload.tensor_count()); ++i) {
    const StreamTensor tensor = payload.tensor(i);
    std::copy_n(tensor.shape, StreamTensor::kRank, tensors[i].shape);
    tensors[i].element_size = tensor.element_size;
    tensors[i].offset = tensor.offset;
  }
  return 0;
}

torch_ethosu_npu* torch_ethosu_npu_create(uint32_t config) {
  return new (std::nothrow) torch_ethosu_npu(config);
}

void torch_ethosu_npu_destroy(torch_ethosu_npu* npu) { delete npu; }

void torch_ethosu_npu_observe(torch_ethosu_npu* npu, void (*callback)(void*, const char*),
                              void* context) {
  npu->observer = {callback, context};
}

int torch_ethosu_run_payload(torch_ethosu_npu* npu, const void* bytes, size_t size,
                             const torch_ethosu_buffer* tensors, size_t tensor_count,
                             torch_ethosu_buffer scratch, size_t fast_scratch_size) try {
  Payload payload;
  Status status = read_payload(view(bytes, size), payload);
  if (status.ok()) status = npu->prepare_for(payload.stream);
  if (!status.ok()) return finish(status);
  std::vector<MutableBytes> views;
  for (size_t i = 0; i < tensor_count; ++i) views.push_back(view(tensors[i]));
  fill_with_noise(view(scratch));
  const Buffers buffers{views.data(), views.size(), view(scratch),
                        noisy_fast_scratch(fast_scratch_size)};
  return finish_run(infer(&npu->driver, payload, buffers, npu->observer), *npu);
} catch (const std::exception&) {
  return finish({Cause::kOutOfMemory, "the host cannot provide the fast scratch"});
}

int torch_ethosu_run_stream(torch_ethosu_npu* npu, const void* command_data, size_t size,
                            const torch_ethosu_buffer* regions, size_t region_count) {
  if (region_count > ETHOSU_REGION_COUNT) {
    return finish({Cause::kUnsupportedPayload, "an NPU has eight regions"});
  }
  CommandStream stream;
  Status status = read_cop(view(command_data, size), stream);
  if (status.ok()) status = npu->prepare_for(stream);
  if (!status.ok()) return finish(status);
  Bytes views[ETHOSU_REGION_COUNT];
  for (size_t i = 0; i < region_count; ++i) views[i] = view(regions[i].data, regions[i].size);
  return finish_run(invoke(&npu->driver, view(command_data, size), views, region_count), *npu);
}

void torch_ethosu_fill_with_noise(torch_ethosu_buffer memory) { fill_with_noise(view(memory)); }
