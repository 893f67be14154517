// A block of working memory that grows on demand and is reused from one operation to the next.
#pragma once

#include <algorithm>
#include <utility>

#include "runtime/emulator/allocator.h"

namespace torch_ethosu::emulator {

class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { release(); }

  // Returns null if the allocator refuses. Growing discards the contents.
  void* reserve(Allocator& allocator, uint64_t bytes) {
    if (data_ != nullptr && bytes <= size_) return data_;
    release();
    if (bytes > PTRDIFF_MAX) return nullptr;
    allocator_ = &allocator;
    size_ = std::max<size_t>(bytes, 1);
    return data_ = allocator.allocate(size_);
  }

  void* data() const { return data_; }

  void swap(Buffer& other) {
    std::swap(allocator_, other.allocator_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

 private:
  void release() {
    if (data_ != nullptr) allocator_->release(data_, size_);
    data_ = nullptr;
  }

  Allocator* allocator_ = nullptr;
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace torch_ethosu::emulator
