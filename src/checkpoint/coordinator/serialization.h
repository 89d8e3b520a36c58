// Encodes the messages between ranks. Both ends run one release on one kind of machine, and no
// message is stored, so scalars are copied as raw bytes. A struct is serializable if a static
// `fields(self)` returns its members.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "base/errors.h"

namespace headrace::wire {

template <typename T>
concept Struct = requires(T& value) { T::fields(value); };

// A list of these is copied in one piece.
template <typename T>
concept Plain = std::has_unique_object_representations_v<T>;

[[noreturn]] inline void refuse_message() {
  fail(Kind::invalid, "the ranks run different releases of headrace");
}

template <typename T>
void put(std::string& out, const T& value) {
  if constexpr (Struct<T>) {
    std::apply([&](const auto&... members) { (put(out, members), ...); }, T::fields(value));
  } else if constexpr (std::is_scalar_v<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (Plain<typename T::value_type>) {
    put(out, value.size());
    out.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof value.front());
  } else {
    put(out, value.size());
    for (const auto& item : value) put(out, item);
  }
}

template <typename T>
void take(std::string_view& in, T& value) {
  if constexpr (Struct<T>) {
    std::apply([&](auto&... members) { (take(in, members), ...); }, T::fields(value));
  } else if constexpr (std::is_scalar_v<T>) {
    if (in.size() < sizeof value) refuse_message();
    in.copy(reinterpret_cast<char*>(&value), sizeof value);
    in.remove_prefix(sizeof value);
  } else if constexpr (Plain<typename T::value_type>) {
    std::size_t count = 0;
    take(in, count);
    if (count > in.size() / sizeof value.front()) refuse_message();
    value.resize(count);
    in.remove_prefix(in.copy(reinterpret_cast<char*>(value.data()), count * sizeof value.front()));
  } else {
    std::size_t count = 0;
    take(in, count);
    value.resize(std::min(count, in.size() + 1));
    for (auto& item : value) take(in, item);
  }
}

template <typename T>
std::string encode(const T& value) {
  std::string out;
  put(out, value);
  return out;
}

template <typename T>
T decode(std::string_view in) {
  T value{};
  take(in, value);
  return value;
}

// Appends a number that is not negative, in as few bytes as hold it at seven bits each.
template <typename Number>
void put_number(std::string& out, Number number) {
  auto rest = static_cast<std::uint64_t>(number);
  for (; rest >= 0x80; rest >>= 7) out += static_cast<char>(rest | 0x80);
  out += static_cast<char>(rest);
}

inline std::uint64_t take_number(std::string_view& in) {
  std::uint64_t number = 0;
  for (unsigned shift = 0; shift < 64 && !in.empty(); shift += 7) {
    const auto byte = static_cast<std::uint8_t>(in.front());
    in.remove_prefix(1);
    number |= std::uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return number;
  }
  refuse_message();
}

inline void put_bytes(std::string& out, std::string_view bytes) {
  put_number(out, bytes.size());
  out += bytes;
}

// The result points into the message.
inline std::string_view take_bytes(std::string_view& in) {
  const std::uint64_t count = take_number(in);
  if (count > in.size()) refuse_message();
  const std::string_view bytes = in.substr(0, count);
  in.remove_prefix(count);
  return bytes;
}

}  // namespace headrace::wire
