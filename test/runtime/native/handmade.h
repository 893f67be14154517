// Payloads written by hand. Their only command is a copy, which all three products encode alike.
#pragma once

#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "runtime/core/bytes.h"

namespace handmade {

using Data = std::vector<uint8_t>;
using Words = std::vector<uint32_t>;

constexpr uint32_t kU55 = 0x00001807, kU65 = 0x10003008, kU85 = 0x20000118;
constexpr uint32_t kStop = 0xffff0000;

inline Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline Data to_data(const Words& words) {
  Data data;
  for (const uint32_t word : words) {
    for (int shift = 0; shift < 32; shift += 8) data.push_back(static_cast<uint8_t>(word >> shift));
  }
  return data;
}

inline torch_ethosu::Bytes view(const Data& data) { return {data.data(), data.size()}; }

inline Words copy(uint32_t from_region, uint32_t from, uint32_t to_region, uint32_t to,
                  uint32_t size) {
  return Words{0x130 | from_region << 16, 0x131 | to_region << 16} +
         Words{0x4030, from, 0x4031, to, 0x4032, size} + Words{0x10, 0x11};
}

inline uint32_t id_for(uint32_t config) { return config >> 28 == 2 ? 0x20007000 : 0x10066001; }

inline Words cop1(const Words& commands, uint32_t config = kU55) {
  const auto count = static_cast<uint32_t>(commands.size());
  const uint32_t record = 2 | count << 16 | count >> 16 << 8;
  return Words{0x31504f43, 0x00100001, config, id_for(config), 5, 5, 5, record} + commands;
}

inline Words cop2(const Words& commands, uint32_t config = kU55) {
  const auto size = static_cast<uint32_t>(4 * commands.size());
  return Words{0x32504f43, 1, 48 + size, 0, 1, 40 + size, 36} +
         Words{0x5645554d, 1, 20, config, id_for(config), 1, 0, 0, ~0u} + commands;
}

inline Words tensor(uint32_t elements, uint32_t element_size, uint32_t offset,
                    uint32_t region = 1) {
  return {1, 1, 1, 1, 1, elements, element_size, offset, region};
}

// By default, copies 16 bytes from its input to its output.
struct Blocks {
  std::vector<std::pair<std::string, Data>> list = {
      {"vela_bin_stream", {}},
      {"cmd_data", to_data(cop1(copy(1, 0, 1, 16, 16) + Words{kStop}))},
      {"weight_data", Data(20, 7)},
      {"scratch_size", to_data({32})},
      {"inputs", to_data(Words{1} + tensor(16, 1, 0))},
      {"outputs", to_data(Words{1} + tensor(8, 2, 16))},
      {"vela_end_stream", {}}};

  Blocks& with(const std::string& name, const Words& words) {
    for (auto& block : list) {
      if (block.first == name) block.second = to_data(words);
    }
    return *this;
  }

  Data payload() const {
    Data out;
    for (const auto& [name, data] : list) {
      const Data header = to_data({static_cast<uint32_t>(data.size()), 0, 0, 0});
      out.insert(out.end(), name.begin(), name.end());
      out.resize(out.size() + 16 - name.size());
      out.insert(out.end(), header.begin(), header.end());
      out.insert(out.end(), data.begin(), data.end());
      out.resize(out.size() + -out.size() % 16);
    }
    return out;
  }
};

inline Data counting(size_t size, uint8_t first = 1) {
  Data data(size);
  for (uint8_t& byte : data) byte = first++;
  return data;
}

// The tests hand vectors straight to the NPU.
static_assert(__STDCPP_DEFAULT_NEW_ALIGNMENT__ >= torch_ethosu::kNpuAlignment);

}  // namespace handmade
