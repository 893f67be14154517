#include "runtime/emulator/allocator.h"

#include <algorithm>
#include <new>

#include "runtime/emulator/arithmetic.h"

namespace torch_ethosu::emulator {

// All blocks are multiples of this one's size, so what is left of any can hold another.
struct alignas(std::max_align_t) ArenaAllocator::FreeBlock {
  FreeBlock* next;
  size_t size;

  static size_t size_for(size_t bytes) {
    return round_up(std::max<size_t>(bytes, 1), sizeof(FreeBlock));
  }

  uint8_t* begin() { return reinterpret_cast<uint8_t*>(this); }

  void merge_with_next() {
    if (next == nullptr || begin() + size != next->begin()) return;
    size += next->size;
    next = next->next;
  }
};

ArenaAllocator::ArenaAllocator(void* buffer, size_t size) : buffer_(static_cast<uint8_t*>(buffer)) {
  const size_t gap = -reinterpret_cast<uintptr_t>(buffer) % alignof(FreeBlock);
  if (size < gap + sizeof(FreeBlock)) return;
  const size_t usable = (size - gap) / sizeof(FreeBlock) * sizeof(FreeBlock);
  first_free_ = new (buffer_ + gap) FreeBlock{nullptr, usable};
}

void* ArenaAllocator::allocate(size_t bytes) {
  for (FreeBlock** link = &first_free_; *link != nullptr; link = &(*link)->next) {
    FreeBlock* block = *link;
    if (block->size < bytes) continue;
    const size_t size = FreeBlock::size_for(bytes);
    uint8_t* end = block->begin() + size;
    *link =
        block->size == size ? block->next : new (end) FreeBlock{block->next, block->size - size};
    peak_ = std::max<size_t>(peak_, end - buffer_);
    return block;
  }
  return nullptr;
}

void ArenaAllocator::release(void* memory, size_t bytes) {
  FreeBlock* before = nullptr;
  FreeBlock** link = &first_free_;
  for (; *link != nullptr && *link < memory; link = &(*link)->next) before = *link;
  *link = new (memory) FreeBlock{*link, FreeBlock::size_for(bytes)};
  (*link)->merge_with_next();
  if (before != nullptr) before->merge_with_next();
}

}  // namespace torch_ethosu::emulator
