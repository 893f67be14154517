// The ExecuTorch backend for `EthosUBackend` delegates, the same on a board and on a host.

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/core/event_tracer_hooks_delegate.h>

#include <cstring>
#include <new>
#include <string_view>

#include "runtime/delegate/platform.h"

namespace torch_ethosu::delegate {
namespace {

namespace et = executorch::runtime;
using executorch::aten::ScalarType;

et::Error fail(Status status) {
  platform::report(status);
  switch (status.cause) {
    case Cause::kTruncatedPayload:
    case Cause::kCorruptPayload:
      return et::Error::InvalidProgram;
    case Cause::kUnsupportedPayload:
      return et::Error::NotSupported;
    case Cause::kWrongNpu:
      return et::Error::DelegateInvalidCompatibility;
    case Cause::kWrongTensorType:
      return et::Error::InvalidType;
    case Cause::kMisaligned:
    case Cause::kWrongTensorCount:
    case Cause::kWrongInputSize:
    case Cause::kWrongOutputSize:
      return et::Error::InvalidArgument;
    case Cause::kScratchTooSmall:
    case Cause::kFastScratchTooSmall:
    case Cause::kOutOfMemory:
      return et::Error::MemoryAllocationFailed;
    case Cause::kNoNpu:
      return et::Error::InvalidState;
    default:
      return et::Error::Internal;
  }
}

Status read_fast_scratch_size(et::ArrayRef<et::CompileSpec> specs, size_t& size) {
  constexpr Status kInvalid{Cause::kCorruptPayload, "fast_scratch_size is not a 32-bit number"};
  for (const et::CompileSpec& spec : specs) {
    if (std::strcmp(spec.key, "fast_scratch_size") != 0) continue;
    if (spec.value.nbytes == 0) return kInvalid;
    const char* const digits = static_cast<const char*>(spec.value.buffer);
    uint64_t value = 0;
    for (size_t i = 0; i < spec.value.nbytes; ++i) {
      if (digits[i] < '0' || digits[i] > '9') return kInvalid;
      value = value * 10 + (digits[i] - '0');
      if (value >= UINT32_MAX) return kInvalid;
    }
    size = static_cast<size_t>(value);
  }
  return {};
}

// Returns the memory mode that the compile specs record: ours hold Vela's settings as JSON, and
// those of ExecuTorch's Arm backend hold its flags.
ethosu_memory_mode read_memory_mode(et::ArrayRef<et::CompileSpec> specs) {
  struct Mark {
    const char* key;
    const char* text;
    ethosu_memory_mode mode;
  };
  static constexpr Mark kMarks[] = {
      {"torch_ethosu", R"("arena_mem_area":"Axi1")", ETHOSU_DEDICATED_SRAM},
      {"torch_ethosu", R"("const_mem_area":"Axi1")", ETHOSU_SHARED_SRAM},
      {"torch_ethosu", R"("const_mem_area":"Axi0")", ETHOSU_SRAM_ONLY},
      {"compile_flags", "--memory-mode=Dedicated_Sram", ETHOSU_DEDICATED_SRAM},
      {"compile_flags", "--memory-mode=Shared_Sram", ETHOSU_SHARED_SRAM},
      {"compile_flags", "--memory-mode=Sram_Only", ETHOSU_SRAM_ONLY},
  };
  for (const Mark& mark : kMarks) {  // The first that matches counts.
    for (const et::CompileSpec& spec : specs) {
      const std::string_view value(static_cast<const char*>(spec.value.buffer), spec.value.nbytes);
      if (std::strcmp(spec.key, mark.key) == 0 && value.find(mark.text) != value.npos) {
        return mark.mode;
      }
    }
  }
  return ETHOSU_DEFAULT_MEMORY_MODE;
}

// Takes whole cache lines, so that invalidating the scratch cannot discard a neighbour's data.
// An allocator without room for that still serves, as it does for ExecuTorch's own delegate.
uint8_t* allocate_scratch(et::MemoryAllocator* allocator, size_t size) {
  constexpr size_t kCacheLine = 32;
  if (allocator == nullptr || size > SIZE_MAX - kCacheLine) return nullptr;
  void* scratch =
      allocator->allocate((size + kCacheLine - 1) / kCacheLine * kCacheLine, kCacheLine);
  if (scratch == nullptr) scratch = allocator->allocate(size, kNpuAlignment);
  return static_cast<uint8_t*>(scratch);
}

// Returns zero for a type that cannot be an input or output of a delegate.
uint32_t element_size(ScalarType type) {
  switch (type) {
    case ScalarType::Bool:
    case ScalarType::Byte:
    case ScalarType::Char:
      return 1;
    case ScalarType::Short:
      return 2;
    case ScalarType::Int:
      return 4;
    default:
      return 0;
  }
}

// Tensors are passed as bytes in memory order: the compiler has allowed for their dim order.
Status bind_tensors(Program& program, et::Span<et::EValue*> args) {
  if (args.size() != program.payload.tensor_count()) {
    return {Cause::kWrongTensorCount, "the stream has another number of inputs and outputs"};
  }
  for (size_t i = 0; i < args.size(); ++i) {
    if (!args[i]->isTensor()) return {Cause::kWrongTensorType, "an argument is not a tensor"};
    const auto& tensor = args[i]->toTensor();
    if (element_size(tensor.scalar_type()) != program.payload.tensor(i).element_size) {
      return {Cause::kWrongTensorType, "not an integer or bool of the stream's element size"};
    }
    auto* const data = static_cast<uint8_t*>(tensor.mutable_data_ptr());
    if (data == nullptr) return {Cause::kOutOfMemory, "a tensor has no memory"};
    program.tensors[i] = {data, tensor.nbytes()};
  }
  return {};
}

// Records each phase of an inference as a delegate event, such as an ETDump holds. ExecuTorch's
// hooks do nothing unless ET_EVENT_TRACER_ENABLED is defined.
class PhaseEvents {
 public:
  explicit PhaseEvents(et::EventTracer* tracer) : tracer_(tracer) {}

  Observer observer() { return tracer_ != nullptr ? Observer{enter, this} : Observer{}; }

 private:
  static void enter(void* context, const char* phase) {
    auto& self = *static_cast<PhaseEvents*>(context);
    if (self.is_open_) et::event_tracer_end_profiling_delegate(self.tracer_, self.event_);
    self.is_open_ = phase != nullptr;
    if (self.is_open_) {
      self.event_ = et::event_tracer_start_profiling_delegate(self.tracer_, phase,
                                                              et::kUnsetDelegateDebugIntId);
    }
  }

  et::EventTracer* const tracer_;
  et::EventTracerEntry event_{};
  bool is_open_ = false;
};

class Backend final : public et::BackendInterface {
 public:
  // Otherwise the virtual destructor would link the heap into firmware.
  static void operator delete(void*) {}

  bool is_available() const override { return true; }

  // `processed` is never freed: the NPU reads commands and weights from it in place.
  et::Result<et::DelegateHandle*> init(et::BackendInitContext& context,
                                       et::FreeableBuffer* processed,
                                       et::ArrayRef<et::CompileSpec> specs) const override {
    constexpr Status kFull{Cause::kOutOfMemory, "the method allocator is full"};
    Program program;
    const Bytes bytes{static_cast<const uint8_t*>(processed->data()), processed->size()};
    Status status = read_payload(bytes, program.payload);
    if (status.ok()) status = read_fast_scratch_size(specs, program.fast_scratch_size);
    if (!status.ok()) return fail(status);
    program.memory_mode = read_memory_mode(specs);
    if (!is_npu_aligned(bytes.data)) {
      return fail({Cause::kMisaligned, "the .pte must be 16-byte aligned"});
    }
    const size_t tensors_size = program.payload.tensor_count() * sizeof(MutableBytes);
    auto* const memory = static_cast<uint8_t*>(context.get_runtime_allocator()->allocate(
        sizeof(Program) + tensors_size, alignof(Program)));
    if (memory == nullptr) return fail(kFull);
    program.tensors = reinterpret_cast<MutableBytes*>(memory + sizeof(Program));
    if (status = platform::open(program); !status.ok()) return fail(status);
    return new (memory) Program(program);
  }

  et::Error execute(et::BackendExecutionContext& context, et::DelegateHandle* handle,
                    et::Span<et::EValue*> args) const override {
    Program& program = *static_cast<Program*>(handle);
    if (Status status = bind_tensors(program, args); !status.ok()) return fail(status);
    const size_t size = program.payload.scratch_size;
    uint8_t* const scratch = allocate_scratch(context.get_temp_allocator(), size);
    if (scratch == nullptr) {
      return fail({Cause::kScratchTooSmall, "the temp allocator cannot provide scratch_size"});
    }
    PhaseEvents events(context.event_tracer());
    const Status status = platform::run(program, {scratch, size}, events.observer());
    return status.ok() ? et::Error::Ok : fail(status);
  }

  void destroy(et::DelegateHandle* handle) const override {
    if (handle != nullptr) platform::close(*static_cast<Program*>(handle));
  }
};

}  // namespace

et::Error register_backend() {
  // Never destroyed: a method may outlive static destructors, and firmware has no use for them.
  alignas(Backend) static uint8_t storage[sizeof(Backend)];
  return et::register_backend({"EthosUBackend", ::new (storage) Backend});
}

}  // namespace torch_ethosu::delegate
