// Include this once in a program: it brings `main`, which runs every TEST.
#pragma once

#include <cstdio>
#include <utility>
#include <vector>

namespace check {

inline int failures = 0;
inline std::vector<std::pair<const char*, void (*)()>> tests;

}  // namespace check

#define TEST(name)                                                                  \
  static void name();                                                               \
  static const bool name##_listed = (check::tests.emplace_back(#name, name), true); \
  static void name()

#define CHECK(...)                                                      \
  do {                                                                  \
    if (!(__VA_ARGS__)) {                                               \
      std::printf("%s:%d: not %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      ++check::failures;                                                \
    }                                                                   \
  } while (false)

int main() {
  for (const auto& [name, test] : check::tests) {
    const int before = check::failures;
    test();
    std::printf("%s %s\n", check::failures == before ? "ok    " : "FAILED", name);
  }
  return check::failures != 0 || check::tests.empty();
}
