// Reads and writes JSON without building a tree of objects, since a manifest may have millions of
// values.
#pragma once

#include <array>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/error.h"

namespace headrace {

inline constexpr std::size_t max_json_depth = 256;

// Reads the values of a text in order. Each call consumes one value, and throws an error of the
// given kind if the text is not JSON there, or has another type of value.
class JsonReader {
 public:
  // `depth` is the number of arrays and objects that the text lies within.
  explicit JsonReader(std::string_view json, Error::Kind kind = Error::Kind::damaged,
                      std::size_t depth = 0)
      : json_(json), kind_(kind), depth_(depth) {}

  // Calls visit(key) for each member of an object. It must consume the member's value.
  template <typename Visit>
  void members(const Visit& visit) {  // NOLINT(misc-no-recursion): `enter` limits the depth
    for (bool more = enter('{', '}'); more; more = next('}')) {
      const std::string key = string();
      expect(':');
      visit(std::string_view(key));
    }
  }

  // Calls visit() for each item of an array. It must consume the item.
  template <typename Visit>
  void items(const Visit& visit) {  // NOLINT(misc-no-recursion)
    for (bool more = enter('[', ']'); more; more = next(']')) visit();
  }

  // Returns what read(*this) gives for each item of an array.
  template <typename Read>
  auto list(const Read& read) {
    std::vector<decltype(read(*this))> out;
    items([&] { out.push_back(read(*this)); });
    return out;
  }

  std::string string();
  // Reads an integer that is not negative, and fits the type.
  template <typename Integer>
  Integer count() {
    return static_cast<Integer>(count_up_to(std::numeric_limits<Integer>::max()));
  }
  // Checks a value of any type, and returns its text.
  std::string_view skip();

  // Returns the first character of the next value, and does not consume it.
  char peek();
  // Throws unless only white space is left.
  void finish();

 private:
  std::uint64_t count_up_to(std::uint64_t most);
  bool enter(char open, char close);
  bool next(char close);
  void expect(char symbol);
  void expect_type(char first, const char* type);
  void scan_string(std::string* decoded);
  void scan_escape(std::string* decoded);
  std::uint32_t scan_code_unit();
  void scan_number();
  [[noreturn]] void refuse() const;

  std::string_view json_;
  Error::Kind kind_;
  std::size_t depth_;
  std::size_t at_ = 0;
};

// Appends a quoted string. Throws Kind::invalid unless it is UTF-8.
void append_json_string(std::string& out, std::string_view value);

template <typename Integer>
void append_json_number(std::string& out, Integer value) {
  std::array<char, 24> digits{};
  out.append(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
}

void append_json_numbers(std::string& out, std::span<const std::int64_t> values);

}  // namespace headrace
