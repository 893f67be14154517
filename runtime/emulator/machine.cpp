#include "runtime/emulator/machine.h"

namespace torch_ethosu::emulator {
namespace {

uint32_t table_slots(int64_t offset, int64_t length) {
  const int first = offset / kTableSlotBytes;
  const int last = (offset + length - 1) / kTableSlotBytes;
  return (2u << last) - (1u << first);
}

}  // namespace

uint8_t* Machine::resolve(const char* what, const ByteRange& range, Access access) {
  const char* verb = access == Access::kRead ? "reads" : "writes";
  const Region region =
      static_cast<size_t>(range.region) < region_count_ ? regions_[range.region] : Region{};
  const uint64_t size = region.data != nullptr ? region.size : 0;
  if (range.offset < 0 || static_cast<uint64_t>(range.offset + range.length) > size) {
    fault.raise(Error::kOutOfBounds, "%s %s bytes %ld to %ld of region %d, which has %ld bytes",
                what, verb, printable(range.offset), printable(range.offset + range.length - 1),
                range.region, printable(size));
    return nullptr;
  }
  if (access == Access::kWrite && !region.writable) {
    fault.raise(Error::kReadOnlyRegion, "%s writes to region %d", what, range.region);
    return nullptr;
  }
  return region.data + range.offset;
}

bool Machine::spend(uint64_t work) {
  if (work > work_left_) {
    return fault.raise(Error::kLimitReached, "the run takes more work than max_work allows");
  }
  work_left_ -= work;
  return true;
}

bool Machine::check_table_range(int64_t offset, int64_t length) {
  if (offset >= 0 && offset + length <= kTableMemoryBytes) return true;
  return fault.raise(Error::kOutOfBounds, "bytes %ld to %ld are outside the 2048 of table memory",
                     printable(offset), printable(offset + length - 1));
}

uint8_t* Machine::table_for_writing(int64_t offset, int64_t length) {
  if (!check_table_range(offset, length)) return nullptr;
  loaded_table_slots_ |= table_slots(offset, length);
  return workspace.tables + offset;
}

const uint8_t* Machine::table_for_reading(int64_t offset, int64_t length) {
  if (!check_table_range(offset, length)) return nullptr;
  if ((table_slots(offset, length) & ~loaded_table_slots_) != 0) {
    fault.raise(Error::kInvalidOperand, "no DMA has loaded the table at byte %ld of table memory",
                printable(offset));
    return nullptr;
  }
  return workspace.tables + offset;
}

}  // namespace torch_ethosu::emulator
