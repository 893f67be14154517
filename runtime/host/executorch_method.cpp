// Runs a method on ExecuTorch's C++ runtime. Its Python bindings would hold the interpreter's lock
// throughout, take seconds to import, and reduce a delegate's failure to a number.

#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/extension/memory_allocator/malloc_memory_allocator.h>
#include <executorch/runtime/core/exec_aten/util/dim_order_util.h>
#include <executorch/runtime/executor/method.h>
#include <executorch/runtime/executor/program.h>
#include <executorch/runtime/platform/platform.h>

#include <atomic>
#include <csetjmp>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/host/executorch_adapter.h"

namespace et = executorch::runtime;

struct torch_ethosu_method {
  torch_ethosu_method(const void* pte, size_t size) : loader_(pte, size) {}

  et::Error load(const char* name, uint8_t* state) {
    auto program = et::Program::load(&loader_, et::Program::Verification::InternalConsistency);
    if (!program.ok()) return program.error();
    program_.emplace(std::move(*program));
    const auto meta = program_->method_meta(name);
    if (!meta.ok()) return meta.error();
    for (size_t i = 0; i < meta->num_memory_planned_buffers(); ++i) {
      const auto size = meta->memory_planned_buffer_size(i);
      if (!size.ok()) return size.error();
      uint8_t* const arena = i == kStateArena && state != nullptr ? state : zeroed(*size);
      if (arena == nullptr) return et::Error::MemoryAllocationFailed;
      arenas_.emplace_back(arena, static_cast<size_t>(*size));
    }
    planned_.emplace(et::Span<et::Span<uint8_t>>(arenas_.data(), arenas_.size()));
    memory_.emplace(&lasting_, &*planned_, &temporary_);
    auto method = program_->load_method(name, &*memory_);
    if (!method.ok()) return method.error();
    method_.emplace(std::move(*method));
    return give_memory_to_outputs(*meta);
  }

  et::Error execute(const torch_ethosu_tensor* inputs, torch_ethosu_tensor* outputs) {
    const et::MethodMeta meta = method_->method_meta();
    for (size_t i = 0; i < meta.num_inputs(); ++i) {
      const auto tag = meta.input_tag(i);
      if (!tag.ok()) return tag.error();
      ET_CHECK_OK_OR_RETURN_ERROR(*tag == et::Tag::Tensor ? set_tensor(meta, i, *inputs++)
                                                          : set_constant(i));
    }
    ET_CHECK_OK_OR_RETURN_ERROR(method_->execute());
    for (size_t i = 0; i < method_->outputs_size(); ++i) {
      const et::EValue& value = method_->get_output(i);
      if (!value.isTensor()) continue;
      const auto& tensor = value.toTensor();
      *outputs++ = {tensor.mutable_data_ptr(), tensor.sizes().data(), tensor.sizes().size()};
    }
    return et::Error::Ok;
  }

 private:
  // Where ExecuTorch's share_mutable_buffers puts the state.
  static constexpr size_t kStateArena = 1;

  // A mutable buffer without an initial value starts with whatever its arena holds.
  uint8_t* zeroed(size_t size) {
    void* const memory = lasting_.allocate(size + 1, 16);
    return memory != nullptr ? static_cast<uint8_t*>(std::memset(memory, 0, size)) : nullptr;
  }

  et::Error give_memory_to_outputs(const et::MethodMeta& meta) {
    for (size_t i = 0; i < method_->outputs_size(); ++i) {
      if (!method_->get_output(i).isTensor()) continue;
      const auto info = meta.output_tensor_meta(i);
      if (!info.ok()) return info.error();
      if (info->is_memory_planned()) continue;
      uint8_t* const memory = zeroed(info->nbytes());
      if (memory == nullptr) return et::Error::MemoryAllocationFailed;
      ET_CHECK_OK_OR_RETURN_ERROR(method_->set_output_data_ptr(memory, info->nbytes(), i));
    }
    return et::Error::Ok;
  }

  et::Error set_tensor(const et::MethodMeta& meta, size_t index, const torch_ethosu_tensor& input) {
    const auto info = meta.input_tensor_meta(index);
    if (!info.ok()) return info.error();
    if (input.rank != info->dim_order().size()) return et::Error::InvalidArgument;
    std::vector<int32_t> sizes(input.sizes, input.sizes + input.rank), strides(input.rank);
    std::vector<uint8_t> order(info->dim_order().begin(), info->dim_order().end());
    ET_CHECK_OK_OR_RETURN_ERROR(
        et::dim_order_to_stride(sizes.data(), order.data(), input.rank, strides.data()));
    executorch::aten::TensorImpl tensor(info->scalar_type(), input.rank, sizes.data(), input.data,
                                        order.data(), strides.data());
    return method_->set_input(executorch::aten::Tensor(&tensor), index);
  }

  // Export fixed this input's value, but ExecuTorch still wants to be given it.
  et::Error set_constant(size_t index) {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    const et::EValue value = method_->get_input(index);
#pragma GCC diagnostic pop
    return method_->set_input(value, index);
  }

  // Each refers to those before it.
  executorch::extension::BufferDataLoader loader_;
  executorch::extension::MallocMemoryAllocator lasting_, temporary_;
  std::vector<et::Span<uint8_t>> arenas_;
  std::optional<et::HierarchicalAllocator> planned_;
  std::optional<et::MemoryManager> memory_;
  std::optional<et::Program> program_;
  std::optional<et::Method> method_;
};

namespace {

std::atomic<pal_emit_log_message_method> g_usual_logger;
std::atomic<pal_abort_method> g_usual_abort;
thread_local std::string t_logged_errors;
thread_local std::jmp_buf* t_after_abort;

// During our own calls ExecuTorch's errors go into the failure, and its chatter is dropped.
void log_message(et_timestamp_t time, et_pal_log_level_t level, const char* file,
                 const char* function, size_t line, const char* message, size_t length) {
  constexpr size_t kEnough = 400;
  if (!torch_ethosu::adapter::this_thread().in_own_call) {
    g_usual_logger.load()(time, level, file, function, line, message, length);
  } else if ((level == kError || level == kFatal) && t_logged_errors.size() < kEnough) {
    t_logged_errors.append("; ").append(message, length);
  }
}

// Some kernels abort on arguments that they do not take. During our own calls, that fails only the
// call. ExecuTorch is built without exceptions, so this jumps, and leaks what the kernel holds.
void abort_call() {
  if (t_after_abort != nullptr) std::longjmp(*t_after_abort, 1);
  g_usual_abort.load()();
}

template <typename Call>
et::Error surviving_abort(Call call) {
  struct Restore {
    std::jmp_buf* const outer = t_after_abort;
    ~Restore() { t_after_abort = outer; }
  } restore;
  std::jmp_buf here;
  if (setjmp(here) != 0) return et::Error::Internal;
  t_after_abort = &here;
  return call();
}

// The Python bindings use register_pal when they load, which may be later, and it complains of a
// second caller. So this edits the table, again if need be.
void intercept_platform() {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  auto& table = *const_cast<et::PalImpl*>(et::get_pal_impl());
  if (table.emit_log_message != log_message) {
    g_usual_logger = std::exchange(table.emit_log_message, log_message);
  }
  if (table.abort != abort_call) g_usual_abort = std::exchange(table.abort, abort_call);
}

template <typename Call>
int guarded(const char* step, torch_ethosu_redirect redirect, Call call) {
  intercept_platform();
  t_logged_errors.clear();
  auto& state = torch_ethosu::adapter::this_thread();
  state = {true, redirect, ""};
  et::Error error = et::Error::MemoryAllocationFailed;
  try {
    error = surviving_abort(call);
  } catch (const std::bad_alloc&) {
  }
  state.in_own_call = false;
  state.redirect = nullptr;
  if (error == et::Error::Ok) return 0;
  if (state.failure.empty()) {
    state.failure = std::string("ExecuTorch error: ") + et::to_string(error) + " while " + step +
                    t_logged_errors;
  }
  return -1;
}

}  // namespace

torch_ethosu_method* torch_ethosu_method_load(const void* pte, size_t pte_size, const char* name,
                                              void* state) {
  std::unique_ptr<torch_ethosu_method> method;
  const int result = guarded("loading the program", nullptr, [&] {
    method = std::make_unique<torch_ethosu_method>(pte, pte_size);
    return method->load(name, static_cast<uint8_t*>(state));
  });
  return result == 0 ? method.release() : nullptr;
}

void torch_ethosu_method_destroy(torch_ethosu_method* method) { delete method; }

int torch_ethosu_method_execute(torch_ethosu_method* method, const torch_ethosu_tensor* inputs,
                                torch_ethosu_tensor* outputs, torch_ethosu_redirect redirect) {
  return guarded("running the program", redirect, [&] { return method->execute(inputs, outputs); });
}
