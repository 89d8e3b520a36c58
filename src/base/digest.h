// A small hash with which ranks compare their arguments.
#pragma once

#include <cstdint>

namespace headrace {

// Hashes a sequence of integers in a few cycles, with the same result in every process. It detects
// accidental differences, and is not cryptographic.
class Digest {
 public:
  template <typename... Words>
  constexpr Digest& add(Words... words) noexcept {
    (mix(static_cast<std::uint64_t>(words)), ...);
    return *this;
  }
  template <typename List>
  constexpr Digest& add_all(const List& words) noexcept {
    for (const auto word : words) add(word);
    return add(words.size());
  }

  [[nodiscard]] constexpr std::uint64_t value() const noexcept { return value_; }

 private:
  constexpr void mix(std::uint64_t word) noexcept {
    value_ = (value_ ^ word) * 0x9E3779B97F4A7C15;
    value_ = (value_ ^ (value_ >> 29)) + 1;
  }

  std::uint64_t value_ = 1;
};

}  // namespace headrace
