// Encodes the messages between ranks. Both ends run one release on one kind of machine, and no
// message is stored, so scalars are copied as raw bytes. A struct is serializable if a static
// `fields(self)` returns its members.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "base/errors.h"

namespace headrace::wire {

template <typename T>
concept Struct = requires(T& value) { T::fields(value); };

template <typename T>
void put(std::string& out, const T& value) {
  if constexpr (Struct<T>) {
    std::apply([&](const auto&... members) { (put(out, members), ...); }, T::fields(value));
  } else if constexpr (std::is_scalar_v<T>) {
    out.append(reinterpret_cast<const char*>(&value), sizeof value);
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
    if (in.size() < sizeof value)
      fail(Kind::invalid, "the ranks run different releases of headrace");
    in.copy(reinterpret_cast<char*>(&value), sizeof value);
    in.remove_prefix(sizeof value);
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

}  // namespace headrace::wire
