#include "runtime/corstone/record.h"

#include "runtime/corstone/semihosting.h"

namespace torch_ethosu::corstone {

Text& Text::operator<<(const char* text) {
  while (*text != '\0' && size_ + 1 < sizeof characters_) characters_[size_++] = *text++;
  return *this;
}

Text& Text::operator<<(uint64_t number) {
  if (number >= 10) *this << number / 10;
  const char digit[] = {static_cast<char>('0' + number % 10), '\0'};
  return *this << digit;
}

Text& Text::operator<<(Hex number) {
  char digits[] = "0x00000000";
  for (int i = 0; i < 8; ++i) digits[9 - i] = "0123456789abcdef"[number.value >> 4 * i & 0xf];
  return *this << digits;
}

void finish(const Record& record) {
  Text text;
  text << "result=" << record.result << "\ndetail=" << record.detail << "\n";
  if (record.cycles != 0) text << "cycles=" << record.cycles << "\n";
  text << "end\n";
  semihosting::print(text.c_str());
  const bool written = semihosting::write_file(
      "result.txt", {reinterpret_cast<const uint8_t*>(text.c_str()), text.size()});
  semihosting::exit(written && record.ok() ? 0 : 1);
}

}  // namespace torch_ethosu::corstone
