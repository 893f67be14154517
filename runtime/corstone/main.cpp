// Runs one delegate payload on files in the simulator's working folder.
//
// Reads   payload.bin            a vela_bin_stream
//         input0.bin, ...        raw bytes
//         fast_scratch_size.bin  optional; one little-endian 32-bit word
// Writes  output0.bin, ...       raw bytes
//         result.txt             last; lines "result=", "detail=", perhaps "cycles=", then "end"

#include "runtime/corstone/board.h"
#include "runtime/corstone/npu.h"
#include "runtime/corstone/semihosting.h"

namespace torch_ethosu::corstone {
namespace {

// More than any of Arm's dedicated-SRAM systems has.
constexpr uint32_t kDefaultFastScratchSize = 1 << 20;

class Arena {
 public:
  Arena(uint8_t* begin, uint8_t* end) : next_(begin), end_(end) {}

  size_t left() const { return end_ - next_; }

  // Aligned for the NPU. Ends the run if there is no room.
  MutableBytes take(size_t size, Cause failure = Cause::kOutOfMemory) {
    if (size > left()) finish({cause_name(failure), "the job does not fit the board's memory"});
    const MutableBytes taken{next_, size};
    next_ += size + -size % kNpuAlignment;
    return taken;
  }

 private:
  uint8_t* next_;
  uint8_t* end_;
};

[[noreturn]] void fail_on_file(const char* verb, const char* name) {
  Text detail;
  detail << "cannot " << verb << " " << name;
  finish({kFirmwareFault, detail.c_str()});
}

Text numbered(const char* stem, size_t index) { return Text() << stem << index << ".bin"; }

MutableBytes load(const char* name, Arena& arena) {
  size_t size = 0;
  if (!semihosting::file_size(name, size)) fail_on_file("open", name);
  const MutableBytes contents = arena.take(size);
  if (!semihosting::read_file(name, contents)) fail_on_file("read", name);
  return contents;
}

uint32_t fast_scratch_size(const Payload& payload) {
  constexpr char kName[] = "fast_scratch_size.bin";
  size_t size = 0;
  if (!semihosting::file_size(kName, size)) {
    return payload.stream.config.product() == ConfigWord::kU55 ? 0 : kDefaultFastScratchSize;
  }
  uint8_t word[4];
  if (size != sizeof word || !semihosting::read_file(kName, {word, size})) {
    fail_on_file("read", kName);
  }
  return Bytes{word, size}.word_at(0);
}

// Fast scratch has the first claim to SRAM, and comes last in it so that an overrun hits nothing.
void place_scratch(const Payload& payload, Arena& ddr, Buffers& buffers) {
  Arena sram(sram_begin, sram_end);
  const size_t fast_size = fast_scratch_size(payload);
  const bool fast_fits = fast_size <= sram.left();
  const size_t room = sram.left() - (fast_fits ? fast_size + -fast_size % kNpuAlignment : 0);
  buffers.scratch = (payload.scratch_size <= room ? sram : ddr)
                        .take(payload.scratch_size, Cause::kScratchTooSmall);
  buffers.fast_scratch = (fast_fits ? sram : ddr).take(fast_size, Cause::kFastScratchTooSmall);
}

}  // namespace

void run_job() {
  Arena ddr(ddr_begin, ddr_end);
  const MutableBytes file = load("payload.bin", ddr);
  Payload payload;
  if (const Status status = read_payload({file.data, file.size}, payload); !status.ok()) {
    finish({cause_name(status.cause), status.detail});
  }

  Buffers buffers;
  place_scratch(payload, ddr, buffers);
  const size_t count = payload.tensor_count(), input_count = payload.inputs.size();
  auto* const tensors =
      reinterpret_cast<MutableBytes*>(ddr.take(count * sizeof(MutableBytes)).data);
  for (size_t i = 0; i < count; ++i) {
    tensors[i] = i < input_count ? load(numbered("input", i).c_str(), ddr)
                                 : ddr.take(payload.tensor(i).size);
  }
  buffers.tensors = tensors;
  buffers.tensor_count = count;

  const Record record = run_on_npu(payload, buffers, ddr.take(ddr.left()));
  for (size_t i = input_count; i < count && record.ok(); ++i) {
    const Text name = numbered("output", i - input_count);
    if (!semihosting::write_file(name.c_str(), {tensors[i].data, tensors[i].size})) {
      fail_on_file("write", name.c_str());
    }
  }
  finish(record);
}

}  // namespace torch_ethosu::corstone
