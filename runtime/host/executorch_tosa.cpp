// The ExecuTorch backend for `TOSABackend` delegates. It hands each call to a function that
// adapter.py provides, which runs the TOSA reference model.

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/log.h>

#include <vector>

#include "runtime/host/executorch_adapter.h"

namespace torch_ethosu::adapter {
namespace {

namespace et = executorch::runtime;

class TosaBackend final : public et::BackendInterface {
 public:
  explicit TosaBackend(torch_ethosu_run_tosa run) : run_(run) {}

  bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext&, et::FreeableBuffer* processed,
                                       et::ArrayRef<et::CompileSpec>) const override {
    return processed;
  }

  et::Error execute(et::BackendExecutionContext&, et::DelegateHandle* handle,
                    et::Span<et::EValue*> args) const override {
    const auto& flatbuffer = *static_cast<const et::FreeableBuffer*>(handle);
    std::vector<torch_ethosu_buffer> tensors;
    for (const et::EValue* argument : args) {
      if (!argument->isTensor()) return fail("wrong tensor type: an argument is not a tensor");
      const auto& tensor = argument->toTensor();
      auto* const data = static_cast<uint8_t*>(tensor.mutable_data_ptr());
      if (data == nullptr) return fail("out of memory: a tensor has no memory");
      tensors.push_back({data, tensor.nbytes()});
    }
    char failure[1024] = {};
    const int result = run_(flatbuffer.data(), flatbuffer.size(), tensors.data(), tensors.size(),
                            failure, sizeof(failure) - 1);
    return result == 0 ? et::Error::Ok : fail(failure);
  }

 private:
  static et::Error fail(const char* failure) {
    this_thread().failure = failure;
    if (!this_thread().in_own_call) ET_LOG(Error, "TOSABackend: %s", failure);
    return et::Error::Internal;
  }

  const torch_ethosu_run_tosa run_;
};

}  // namespace
}  // namespace torch_ethosu::adapter

void torch_ethosu_adapter_register_tosa(torch_ethosu_run_tosa run) {
  static constexpr char kName[] = "TOSABackend";  // ExecuTorch keeps the pointer.
  if (executorch::runtime::get_backend_class(kName) != nullptr) return;
  // Never destroyed: a method may outlive static destructors.
  (void)executorch::runtime::register_backend({kName, new torch_ethosu::adapter::TosaBackend(run)});
}
