// A bit-exact emulator of the Ethos-U55, U65 and U85 command streams. See docs/emulator.md.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/emulator/allocator.h"

namespace torch_ethosu::emulator {

// Numbered as in bits 31:28 of the CONFIG register.
enum class Product : uint8_t { kU55 = 0, kU65 = 1, kU85 = 2 };

struct NpuConfig {
  Product product;
  uint32_t macs;  // Per cycle, summed over cores: the 128 of "ethos-u55-128".

  // From a payload's config word or the CONFIG register. The result may not be `valid()`.
  static NpuConfig from_config_word(uint32_t word);
  // Whether this is one of the eleven NPUs that exist.
  bool valid() const;
};

constexpr size_t kMaxRegions = 8;

// The memory behind one base pointer. Regions may alias each other and need no alignment.
struct Region {
  uint8_t* data = nullptr;
  size_t size = 0;
  bool writable = true;
};

enum class Error : uint8_t {
  kOk = 0,
  kUnknownNpu,       // The NpuConfig names no existing NPU.
  kTruncatedStream,  // The commands end inside a command, or without a STOP.
  kUnknownCommand,   // An opcode that this NPU does not have.
  kInvalidOperand,   // A reserved field value, or registers that contradict each other.
  kNotModelled,      // A feature of the NPU that the emulator refuses to guess at.
  kOutOfBounds,      // An access outside its region, or to a region that was not given.
  kReadOnlyRegion,   // A write to a region that is not writable.
  kCorruptWeights,   // A weight stream that does not decode, or does not fit its operation.
  kBadBranch,        // A branch to a place outside the stream.
  kLimitReached,     // One of the Limits, such as by an endless loop.
  kOutOfMemory,      // The Allocator refused.
  kHazard,           // A command uses the memory of one that may not have finished.
};

// A stable lower-case name, such as "out of bounds".
const char* error_name(Error error);

struct Status {
  Error error = Error::kOk;
  size_t offset = 0;       // Of the failing command, in bytes from the first command.
  char message[192] = {};  // Names the command, its offset and the fault. Empty on success.

  bool ok() const { return error == Error::kOk; }
};

struct Limits {
  // Branches taken in one run. Only the U85 branches.
  uint64_t max_branches = 1'000'000;
  // Multiply-accumulates plus elements moved in one run. Bounds the time of a corrupt stream.
  uint64_t max_work = uint64_t{1} << 40;
  // The cache of decoded weights is emptied rather than grown past this many bytes.
  size_t max_cache_bytes = size_t{1} << 30;
};

class Workspace;

// One emulated NPU. Keep it for as long as its program is loaded: it holds the working memory and
// the decoded weights, which are found by content, so any stream may follow any other.
// An Emulator serves one thread at a time; separate Emulators share nothing.
class Emulator {
 public:
  // Allocates nothing until the first run. The allocator must outlive the Emulator.
  explicit Emulator(Allocator& allocator, const Limits& limits = {});
  ~Emulator();
  Emulator(const Emulator&) = delete;
  Emulator& operator=(const Emulator&) = delete;

  // Executes `command_bytes` bytes of commands (no COP header; any alignment) from the first one to
  // STOP, starting from reset registers. Region n of the stream is `regions[n]`.
  // After a failure the writable regions hold the results of the commands before it.
  Status run(const NpuConfig& npu, const void* commands, size_t command_bytes,
             const Region* regions, size_t region_count);

 private:
  Allocator& allocator_;
  Limits limits_;
  Workspace* workspace_ = nullptr;
};

}  // namespace torch_ethosu::emulator
