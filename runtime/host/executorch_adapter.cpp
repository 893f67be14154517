// The delegate's platform on a host: an emulated NPU for each delegate call.
// ExecuTorch has no stable ABI, so adapter.py compiles this against the installed version.

#include <executorch/runtime/platform/log.h>

#include <string>
#include <vector>

#include "runtime/delegate/platform.h"
#include "runtime/host/torch_ethosu.h"

// Runs a payload somewhere other than the emulator, and returns 0 on success.
using Redirect = int (*)(const void* payload, size_t payload_size,
                         const torch_ethosu_buffer* tensors, size_t tensor_count,
                         size_t fast_scratch_size);

namespace {

thread_local Redirect t_redirect = nullptr;
thread_local std::string t_failure;

// The C API or the redirect has the real cause.
constexpr torch_ethosu::Status kEmulatorFailed{torch_ethosu::Cause::kNpuFault, "see the emulator"};
constexpr torch_ethosu::Status kRedirectFailed{torch_ethosu::Cause::kNpuFault,
                                               "the simulator failed"};

}  // namespace

namespace torch_ethosu::delegate::platform {

static_assert(kUnknownSize == TORCH_ETHOSU_UNKNOWN_SIZE);

Status open(Program& program) {
  program.npu = torch_ethosu_npu_create(0);
  return program.npu != nullptr ? Status{} : Status{Cause::kOutOfMemory, "for the emulator"};
}

Status run(const Program& program, MutableBytes scratch) {
  std::vector<torch_ethosu_buffer> tensors;
  for (size_t i = 0; i < program.payload.tensor_count(); ++i) {
    tensors.push_back({program.tensors[i].data, program.tensors[i].size});
  }
  const Bytes payload = program.payload.whole;
  if (t_redirect != nullptr) {
    const int result = t_redirect(payload.data, payload.size, tensors.data(), tensors.size(),
                                  program.fast_scratch_size);
    return result == 0 ? Status{} : kRedirectFailed;
  }
  const int result = torch_ethosu_run_payload(
      static_cast<torch_ethosu_npu*>(program.npu), payload.data, payload.size, tensors.data(),
      tensors.size(), {scratch.data, scratch.size}, program.fast_scratch_size);
  return result == 0 ? Status{} : kEmulatorFailed;
}

void close(Program& program) {
  torch_ethosu_npu_destroy(static_cast<torch_ethosu_npu*>(program.npu));
}

void report(Status failure) {
  t_failure = failure.detail == kEmulatorFailed.detail
                  ? torch_ethosu_last_error()
                  : std::string(cause_name(failure.cause)) + ": " + failure.detail;
  ET_LOG(Error, "EthosUBackend: %s", t_failure.c_str());
}

}  // namespace torch_ethosu::delegate::platform

extern "C" {

// Returns ExecuTorch's error code.
TORCH_ETHOSU_API uint32_t torch_ethosu_adapter_register() {
  return static_cast<uint32_t>(torch_ethosu::delegate::register_backend());
}

// Forgets this thread's last failure, and sends its payloads to `redirect`, or if that is null, to
// the emulator.
TORCH_ETHOSU_API void torch_ethosu_adapter_begin(Redirect redirect) {
  t_redirect = redirect;
  t_failure.clear();
}

// "cause: detail" of this thread's last failed delegate, or an empty string.
TORCH_ETHOSU_API const char* torch_ethosu_adapter_failure() { return t_failure.c_str(); }

}  // extern "C"
