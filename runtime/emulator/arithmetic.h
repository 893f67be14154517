// Integer helpers that stay defined for any value a corrupt stream can hold.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are read in host byte order");

// Marks a function whose loops are worth compiling once per x86 vector level. The choice is made
// by an ifunc resolver, which needs glibc and runs before the sanitizers are ready.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12 && \
    !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define ETHOSU_VECTORIZED \
  __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define ETHOSU_VECTORIZED
#endif

namespace torch_ethosu::emulator {

// Bits high:low of a word, as the register descriptions write them.
constexpr uint32_t bits(uint32_t word, int high, int low) {
  return (word >> low) & (UINT32_MAX >> (31 - high + low));
}

constexpr bool bit(uint32_t word, int position) { return (word >> position) & 1; }

// The low `width` bits as a two's complement number.
constexpr int64_t sign_extend(uint64_t value, int width) {
  return static_cast<int64_t>(value << (64 - width)) >> (64 - width);
}

constexpr int bit_width(uint64_t value) { return value == 0 ? 0 : 64 - __builtin_clzll(value); }

template <typename T>
constexpr T round_up(T value, int multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// The product, or UINT64_MAX if it does not fit, which no budget or allocator grants.
inline uint64_t saturating_product(std::initializer_list<int64_t> factors) {
  uint64_t product = 1;
  for (const int64_t factor : factors) {
    if (__builtin_mul_overflow(product, static_cast<uint64_t>(factor), &product)) return UINT64_MAX;
  }
  return product;
}

// Regions need no alignment, so every access goes through memcpy.
template <typename T>
T load(const uint8_t* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <typename T>
void store(uint8_t* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

}  // namespace torch_ethosu::emulator
