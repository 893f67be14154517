// Host kernels for cortex_m::quantize_per_tensor and cortex_m::dequantize_per_tensor, which
// ExecuTorch builds only for the device. They compute what the quantized_decomposed pair does.

#include <executorch/runtime/core/evalue.h>
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>
#include <executorch/runtime/kernel/kernel_runtime_context.h>
#include <executorch/runtime/kernel/operator_registry.h>
#include <executorch/runtime/platform/log.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "runtime/host/executorch_adapter.h"

namespace torch_ethosu::adapter {
namespace {

namespace et = executorch::runtime;
using executorch::aten::ScalarType;
using executorch::aten::Tensor;
using Arguments = et::Span<et::EValue*>;

// Both operators have these arguments. The last is the result, which is `out` again.
enum Position { kInput, kScale, kZeroPoint, kMin, kMax, kDtype, kOut, kResult, kCount };

bool has_expected_tags(Arguments args) {
  return args.size() == kCount && args[kInput]->isTensor() && args[kScale]->isDouble() &&
         args[kZeroPoint]->isInt() && args[kMin]->isInt() && args[kMax]->isInt() &&
         args[kOut]->isTensor();
}

// Returns false if the bounds are not a range of T.
template <typename T>
bool convert(Arguments args, const Tensor& real, const Tensor& quantized, bool quantize) {
  const int64_t low = args[kMin]->toInt(), high = args[kMax]->toInt();
  if (low < std::numeric_limits<T>::min() || high > std::numeric_limits<T>::max() || low > high) {
    return false;
  }
  const float scale = static_cast<float>(args[kScale]->toDouble()), inverse = 1.0f / scale;
  const float zero_point = static_cast<float>(args[kZeroPoint]->toInt());
  float* const reals = real.mutable_data_ptr<float>();
  T* const integers = quantized.mutable_data_ptr<T>();
  for (ssize_t i = 0; i < real.numel(); ++i) {
    if (quantize) {
      const float steps = std::isnan(reals[i]) ? 0.0f : std::nearbyint(reals[i] * inverse);
      integers[i] = static_cast<T>(std::clamp<float>(steps + zero_point, low, high));
    } else {
      reals[i] = (integers[i] - zero_point) * scale;
    }
  }
  return true;
}

bool run(Arguments args, bool quantize) {
  if (!has_expected_tags(args)) return false;
  const Tensor &input = args[kInput]->toTensor(), &out = args[kOut]->toTensor();
  if (et::resize_tensor(out, input.sizes()) != et::Error::Ok) return false;
  const Tensor &real = quantize ? input : out, &quantized = quantize ? out : input;
  if (real.scalar_type() != ScalarType::Float) return false;
  switch (quantized.scalar_type()) {
    case ScalarType::Char:
      return convert<int8_t>(args, real, quantized, quantize);
    case ScalarType::Short:
      return convert<int16_t>(args, real, quantized, quantize);
    default:
      return false;
  }
}

template <bool kQuantize>
void kernel(et::KernelRuntimeContext& context, Arguments args) {
  if (run(args, kQuantize)) return;
  ET_LOG(Error, "the cortex_m kernels convert between float32 and a range of int8 or int16");
  context.fail(et::Error::InvalidArgument);
}

// ExecuTorch's own query logs an error when the answer is no.
bool is_registered(const char* name) {
  const auto kernels = et::get_registered_kernels();
  return std::any_of(kernels.begin(), kernels.end(),
                     [&](const et::Kernel& each) { return std::strcmp(each.name_, name) == 0; });
}

}  // namespace

et::Error register_cortex_m_kernels() {
  const et::Kernel kernels[] = {et::Kernel("cortex_m::quantize_per_tensor.out", kernel<true>),
                                et::Kernel("cortex_m::dequantize_per_tensor.out", kernel<false>)};
  for (const et::Kernel& each : kernels) {
    // ExecuTorch aborts if a kernel is registered twice.
    if (is_registered(each.name_)) continue;
    ET_CHECK_OK_OR_RETURN_ERROR(et::register_kernel(each));
  }
  return et::Error::Ok;
}

}  // namespace torch_ethosu::adapter
