// Where the emulator's working memory and decoded weights come from. It has no heap of its own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>

namespace torch_ethosu::emulator {

class Allocator {
 public:
  // Returns memory aligned as malloc's is, or null to refuse.
  virtual void* allocate(size_t bytes) = 0;
  virtual void release(void* memory, size_t bytes) = 0;

 protected:
  ~Allocator() = default;
};

// Hands out one fixed buffer, for firmware: first fit, with the free list kept in the buffer.
class ArenaAllocator final : public Allocator {
 public:
  ArenaAllocator(void* buffer, size_t size);

  void* allocate(size_t bytes) override;
  void release(void* memory, size_t bytes) override;

  // The size of buffer that the runs so far needed.
  size_t peak() const { return peak_; }

 private:
  struct FreeBlock;

  uint8_t* buffer_;
  FreeBlock* first_free_ = nullptr;  // In order of address.
  size_t peak_ = 0;
};

// Grows on demand with malloc, for hosts. The budget keeps a corrupt stream from taking all memory.
class HeapAllocator final : public Allocator {
 public:
  static constexpr size_t kDefaultBudget = SIZE_MAX > UINT32_MAX ? 0xffffffffu : 0x40000000u;

  explicit HeapAllocator(size_t budget = kDefaultBudget) : available_(budget) {}

  void* allocate(size_t bytes) override {
    void* memory = bytes <= available_ ? std::malloc(bytes) : nullptr;
    if (memory != nullptr) available_ -= bytes;
    return memory;
  }

  void release(void* memory, size_t bytes) override {
    std::free(memory);
    available_ += bytes;
  }

 private:
  size_t available_;
};

}  // namespace torch_ethosu::emulator
