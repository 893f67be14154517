#include "runtime/corstone/job.h"

#include "runtime/corstone/board.h"
#include "runtime/corstone/semihosting.h"

// Null unless the image has a generated library.
extern "C" [[gnu::weak]] const LinkedLibrary linked_library;

namespace torch_ethosu::corstone {
namespace {

[[noreturn]] void fail_on_file(const char* verb, const char* name) {
  Text detail;
  detail << "cannot " << verb << " " << name;
  finish({kFirmwareFault, detail.c_str()});
}

size_t size_of(const char* name) {
  size_t size = 0;
  if (!semihosting::file_size(name, size)) fail_on_file("open", name);
  return size;
}

}  // namespace

void run_job() {
  if (&linked_library != nullptr) run_library_job(linked_library);
  run_payload_job();
}

MutableBytes Arena::take(size_t size, Cause failure) {
  if (size > left()) finish({cause_name(failure), "the job does not fit the board's memory"});
  const MutableBytes taken{next_, size};
  next_ += size + -size % kNpuAlignment;
  return taken;
}

// Fast scratch has the first claim to SRAM, and comes last in it so that an overrun hits nothing.
Scratch place_scratch(size_t size, size_t fast_size, Arena& ddr) {
  Arena sram(sram_begin, sram_end);
  const bool fast_fits = fast_size <= sram.left();
  const size_t room = sram.left() - (fast_fits ? fast_size + -fast_size % kNpuAlignment : 0);
  const MutableBytes main = (size <= room ? sram : ddr).take(size, Cause::kScratchTooSmall);
  return {main, (fast_fits ? sram : ddr).take(fast_size, Cause::kFastScratchTooSmall)};
}

Text numbered(const char* stem, size_t index) { return Text() << stem << index << ".bin"; }

bool exists(const char* name) {
  size_t size = 0;
  return semihosting::file_size(name, size);
}

MutableBytes load(const char* name, Arena& arena) {
  const MutableBytes contents = arena.take(size_of(name));
  load_into(name, contents);
  return contents;
}

void load_into(const char* name, MutableBytes memory) {
  if (size_of(name) != memory.size || !semihosting::read_file(name, memory)) {
    fail_on_file("read", name);
  }
}

uint32_t load_word(const char* name) {
  uint8_t word[4];
  load_into(name, {word, sizeof word});
  return Bytes{word, sizeof word}.word_at(0);
}

void save(const char* name, MutableBytes memory) {
  if (!semihosting::write_file(name, {memory.data, memory.size})) fail_on_file("write", name);
}

}  // namespace torch_ethosu::corstone
