// The delegate's platform on a host: an emulated NPU for each delegate call.

#include <executorch/runtime/platform/log.h>
#include <executorch/runtime/platform/runtime.h>

#include <vector>

#include "runtime/delegate/platform.h"
#include "runtime/host/executorch_adapter.h"

namespace torch_ethosu {

adapter::ThreadState& adapter::this_thread() {
  thread_local ThreadState state;
  return state;
}

namespace delegate::platform {

static_assert(kUnknownSize == TORCH_ETHOSU_UNKNOWN_SIZE);

// Stands for the C API's last error.
constexpr Status kEmulatorFailed{Cause::kNpuFault, "the emulator failed"};

Status open(Program& program) {
  program.npu = torch_ethosu_npu_create(0);
  return program.npu != nullptr ? Status{} : Status{Cause::kOutOfMemory, "for the emulator"};
}

Status run(const Program& program, MutableBytes scratch, Observer observer) {
  std::vector<torch_ethosu_buffer> tensors;
  for (size_t i = 0; i < program.payload.tensor_count(); ++i) {
    tensors.push_back({program.tensors[i].data, program.tensors[i].size});
  }
  const Bytes payload = program.payload.whole;
  if (const torch_ethosu_redirect redirect = adapter::this_thread().redirect) {
    const int result = redirect(payload.data, payload.size, tensors.data(), tensors.size(),
                                program.fast_scratch_size);
    return result == 0 ? Status{} : Status{Cause::kNpuFault, "the simulator failed"};
  }
  auto* const npu = static_cast<torch_ethosu_npu*>(program.npu);
  torch_ethosu_npu_observe(npu, observer.callback, observer.context);
  const int result =
      torch_ethosu_run_payload(npu, payload.data, payload.size, tensors.data(), tensors.size(),
                               {scratch.data, scratch.size}, program.fast_scratch_size);
  return result == 0 ? Status{} : kEmulatorFailed;
}

void close(Program& program) {
  torch_ethosu_npu_destroy(static_cast<torch_ethosu_npu*>(program.npu));
}

void report(Status failure) {
  adapter::ThreadState& state = adapter::this_thread();
  state.failure = failure.detail == kEmulatorFailed.detail
                      ? torch_ethosu_last_error()
                      : std::string(cause_name(failure.cause)) + ": " + failure.detail;
  if (!state.in_own_call) ET_LOG(Error, "EthosUBackend: %s", state.failure.c_str());
}

}  // namespace delegate::platform
}  // namespace torch_ethosu

const char* torch_ethosu_adapter_failure() {
  return torch_ethosu::adapter::this_thread().failure.c_str();
}

int torch_ethosu_adapter_register() {
  executorch::runtime::runtime_init();
  executorch::runtime::Error error = torch_ethosu::delegate::register_backend();
  if (error == executorch::runtime::Error::Ok) {
    error = torch_ethosu::adapter::register_cortex_m_kernels();
  }
  if (error == executorch::runtime::Error::Ok) return 0;
  torch_ethosu::adapter::this_thread().failure =
      std::string("ExecuTorch error: ") + executorch::runtime::to_string(error);
  return -1;
}
