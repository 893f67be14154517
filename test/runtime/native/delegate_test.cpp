// The delegate as firmware links it, with the emulated NPU in place of a real one.

#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/runtime.h>

#include "bench.h"
#include "check.h"
#include "handmade.h"
#include "recording_tracer.h"

using namespace handmade;
using namespace executorch::runtime;
using executorch::aten::ScalarType;

static Data g_fast_scratch(64);
extern "C" {
unsigned char* ethosu_fast_scratch = g_fast_scratch.data();
size_t ethosu_fast_scratch_size = g_fast_scratch.size();
}

// One delegate call, from 16 bytes to eight 16-bit integers.
struct Call {
  Error run() {
    runtime_init();
    BackendInterface* const backend = get_backend_class("EthosUBackend");
    if (backend == nullptr) return Error::NotFound;  // Linking alone should have registered it.
    MemoryAllocator lasting(method_memory.size(), method_memory.data());
    MemoryAllocator temporary(temp_memory.size(), temp_memory.data());
    BackendInitContext init_context(&lasting);
    FreeableBuffer processed(payload.data() + payload_offset, payload.size() - payload_offset,
                             nullptr);
    CompileSpec specs[] = {{spec_key, {spec_value.data(), spec_value.size()}},
                           {"fast_scratch_size", {fast_size.data(), fast_size.size()}}};
    const auto handle = backend->init(init_context, &processed, {specs, spec_count});
    if (!handle.ok()) return handle.error();

    int32_t output_elements = 8;
    executorch::aten::TensorImpl source(input_type, 1, &input_elements, input.data());
    executorch::aten::TensorImpl result(ScalarType::Short, 1, &output_elements, output.data());
    EValue values[] = {executorch::aten::Tensor(&source), executorch::aten::Tensor(&result)};
    if (input_is_a_number) values[0] = EValue(int64_t{3});
    EValue* args[] = {&values[0], &values[1]};
    BackendExecutionContext context(tracer, &temporary);
    const Error error = backend->execute(context, *handle, {args, arg_count});
    backend->destroy(*handle);
    next_temporary = reinterpret_cast<uintptr_t>(temporary.allocate(1, 1));
    return error;
  }

  Data payload = Blocks().payload(), input = counting(16), output = Data(16);
  Data method_memory = Data(256), temp_memory = Data(32);
  const char* spec_key = "other";
  std::string spec_value, fast_size;
  size_t payload_offset = 0, spec_count = 1, arg_count = 2;
  ScalarType input_type = ScalarType::Char;
  int32_t input_elements = 16;
  bool input_is_a_number = false;
  uintptr_t next_temporary = 0;
  EventTracer* tracer = nullptr;
};

template <typename Change>
static Error error_after(Change change) {
  Call call;
  change(call);
  const Error error = call.run();
  CHECK(call.output == (error == Error::Ok ? call.input : Data(16)));
  return error;
}

TEST(takes_the_types_that_the_stock_delegate_takes) {
  Bench bench(kU55);
  const std::pair<ScalarType, uint32_t> types[] = {{ScalarType::Char, 1}, {ScalarType::Byte, 1},
                                                   {ScalarType::Bool, 1}, {ScalarType::Short, 2},
                                                   {ScalarType::Int, 4},  {ScalarType::Float, 4}};
  for (const auto& type : types) {
    const Error error = error_after([&](Call& call) {
      call.input_type = type.first;
      call.input_elements = 16 / type.second;
      call.payload =
          Blocks().with("inputs", Words{1} + tensor(16 / type.second, type.second, 0)).payload();
    });
    CHECK(error == (type.first == ScalarType::Float ? Error::InvalidType : Error::Ok));
  }
}

TEST(refuses_what_does_not_fit) {
  Bench bench(kU55);
  CHECK(error_after([](Call& call) { call.payload.pop_back(); }) == Error::InvalidProgram);
  CHECK(error_after([](Call& call) { call.input_elements = 15; }) == Error::InvalidArgument);
  CHECK(error_after([](Call& call) { call.arg_count = 1; }) == Error::InvalidArgument);
  CHECK(error_after([](Call& call) { call.input_is_a_number = true; }) == Error::InvalidType);
  CHECK(error_after([](Call& call) { call.temp_memory = Data(31); }) ==
        Error::MemoryAllocationFailed);
  CHECK(error_after([](Call& call) { call.method_memory = Data(8); }) ==
        Error::MemoryAllocationFailed);
  CHECK(error_after([](Call& call) {
          call.payload_offset = 4;
          call.payload.insert(call.payload.begin(), 4, 0);
        }) == Error::InvalidArgument);
}

TEST(needs_the_right_npu) {
  CHECK(Call().run() == Error::InvalidState);
  Bench bench(kU85);
  CHECK(Call().run() == Error::DelegateInvalidCompatibility);
  CHECK(!bench.driver.reserved);
}

TEST(has_an_event_for_each_phase_and_ends_it_after_a_failure_too) {
  const auto events = [](uint32_t npu, Error expected) {
    Bench bench(npu);
    RecordingTracer tracer;
    CHECK(error_after([&](Call& call) { call.tracer = &tracer; }) == expected);
    return tracer.events;
  };
  CHECK(events(kU55, Error::Ok) == "(ethosu.copy_inputs)(ethosu.npu)(ethosu.copy_outputs)");
  CHECK(events(kU85, Error::DelegateInvalidCompatibility) == "(ethosu.copy_inputs)(ethosu.npu)");
}

// Runs a stream that uses 64 bytes of fast scratch. `fast_size` is what its compile spec says.
static Error error_with(const char* fast_size) {
  return error_after([&](Call& call) {
    const Words commands = copy(1, 0, 2, 48, 16) + copy(2, 48, 1, 16, 16) + Words{kStop};
    call.payload = Blocks().with("cmd_data", cop1(commands, kU65)).payload();
    call.spec_count = fast_size != nullptr ? 2 : 1;
    call.fast_size = fast_size != nullptr ? fast_size : "";
  });
}

TEST(compares_the_recorded_fast_scratch_size_with_the_firmwares) {
  Bench bench(kU65);
  CHECK(error_with(nullptr) == Error::Ok && error_with("64") == Error::Ok);
  CHECK(error_with("65") == Error::MemoryAllocationFailed);
  for (const char* invalid : {"", "-1", "64K", "18446744073709551680"}) {
    CHECK(error_with(invalid) == Error::InvalidProgram);
  }
}

TEST(uses_the_fast_memory_that_was_given_to_init) {
  ethosu_fast_scratch = nullptr;
  ethosu_fast_scratch_size = 0;
  {
    Data memory(64);
    Bench bench(kU65, memory.data(), memory.size());
    CHECK(error_with("64") == Error::Ok && memory[48] == 1);
    CHECK(error_with(nullptr) == Error::Ok);
    CHECK(error_with("65") == Error::MemoryAllocationFailed);
  }
  Bench without(kU65);
  CHECK(error_with("64") == Error::MemoryAllocationFailed);
  ethosu_fast_scratch = g_fast_scratch.data();
  ethosu_fast_scratch_size = g_fast_scratch.size();
}

TEST(takes_the_ports_from_the_programs_memory_mode) {
  const auto ports = [](const char* key, const char* value) {
    Bench bench(kU55);
    const Error error = error_after([&](Call& call) {
      call.spec_key = key;
      call.spec_value = value;
    });
    CHECK(error == Error::Ok);
    return bench.npu.read(0x3c);
  };
  CHECK(ports("torch_ethosu", R"({"const_mem_area":"Axi0","arena_mem_area":"Axi0"})") == 0x11);
  CHECK(ports("torch_ethosu", R"({"const_mem_area":"Axi1","arena_mem_area":"Axi0"})") == 0x13);
  CHECK(ports("torch_ethosu", R"({"const_mem_area":"Axi1","arena_mem_area":"Axi1"})") == 0x1b);
  CHECK(ports("compile_flags", "--system-config=A --memory-mode=Sram_Only") == 0x11);
  CHECK(ports("compile_flags", "--memory-mode=Dedicated_Sram_384KB") == 0x1b);
  CHECK(ports("other", "--memory-mode=Sram_Only") == 0x13);
}

static uint64_t g_scratch = 0;
extern "C" void ethosu_invalidate_dcache(const uint64_t* bases, const size_t*, int) {
  g_scratch = bases[1];
}

TEST(scratch_has_its_cache_lines_to_itself) {
  Bench bench(kU55);
  for (const size_t room : {128, 144, 160, 176}) {
    Call call;
    call.payload = Blocks().with("scratch_size", Words{48}).payload();
    call.temp_memory = Data(room);
    CHECK(call.run() == Error::Ok);
    CHECK(g_scratch % 32 == 0 && call.next_temporary == g_scratch + 64);
  }
}
