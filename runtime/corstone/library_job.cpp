// Runs a generated library on files in the simulator's working folder.
//
// Reads   calls.bin         one little-endian 32-bit word; without this file it runs the self-test
//         method.bin        optional; such a word, with the number of the method to call
//         input0.bin, ...   raw bytes: the inputs of the first call, then those of the next
//         state.bin         optional; as an earlier run wrote it
// Writes  output0.bin, ...  numbered in the same way
//         state.bin
//         result.txt        last, as in payload_job.cpp; the cycles are those of the last call

#include "runtime/corstone/board.h"
#include "runtime/corstone/job.h"
#include "runtime/corstone/npu.h"

namespace torch_ethosu::corstone {
namespace {

MutableBytes bytes_of(LinkedTensor tensor) {
  return {static_cast<uint8_t*>(tensor.data), tensor.size};
}

// Ends the run if the library has failed.
void check(const LinkedLibrary& library, int status, const Text& when) {
  if (status == 0) return;
  Text detail;
  detail << "the library returned " << static_cast<uint64_t>(status) << " " << when.c_str();
  if (const char* const cause = library.cause(status)) finish({cause, detail.c_str()});
  const bool wrong_npu = *library.driver_result == ETHOSU_ERROR_WRONG_NPU;
  finish(record_of({wrong_npu ? Cause::kWrongNpu : Cause::kNpuFault, detail.c_str()}));
}

}  // namespace

void run_library_job(const LinkedLibrary& library) {
  const uint32_t number = exists("method.bin") ? load_word("method.bin") : 0;
  if (number >= library.method_count) finish({"firmware fault", "the library has no such method"});
  const LinkedMethod& method = library.methods[number];
  Arena ddr(ddr_unused, ddr_end);
  const Scratch scratch = place_scratch(library.arena_size, library.fast_scratch_size, ddr);
  const MutableBytes state = ddr.take(library.state_size);
  const size_t count = method.input_count + method.output_count;
  auto* const inputs = reinterpret_cast<LinkedTensor*>(ddr.take(count * sizeof(LinkedTensor)).data);
  const LinkedTensor* const outputs = inputs + method.input_count;
  if (const Status status = start_npu({library.npu_config}, ddr.take(ddr.left())); !status.ok()) {
    finish(record_of(status));
  }
  check(library, library.init(scratch.main.data, scratch.fast.data, state.data),
        Text() << "at its start");
  method.list(inputs);

  if (library.self_test != nullptr && !exists("calls.bin")) {
    begin_call(scratch);
    check(library, library.self_test(), Text() << "in its self-test");
    finish(record_of({}));
  }

  if (exists("state.bin")) load_into("state.bin", state);
  for (uint32_t call = 0, calls = load_word("calls.bin"); call < calls; ++call) {
    begin_call(scratch);
    for (size_t i = 0; i < method.input_count; ++i) {
      load_into(numbered("input", call * method.input_count + i).c_str(), bytes_of(inputs[i]));
    }
    check(library, method.run(), Text() << "in call " << call);
    for (size_t i = 0; i < method.output_count; ++i) {
      save(numbered("output", call * method.output_count + i).c_str(), bytes_of(outputs[i]));
    }
  }
  save("state.bin", state);
  finish(record_of({}));
}

}  // namespace torch_ethosu::corstone
