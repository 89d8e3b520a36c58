#include "checkpoint/format/json_text.h"

#include <bit>

#include "base/errors.h"

namespace headrace {
namespace {

bool is_decimal_digit(char c) { return c >= '0' && c <= '9'; }

// Returns whether a byte stands for itself in a JSON string, and is a whole character.
bool is_literal(char c) {
  const auto byte = static_cast<unsigned char>(c);
  return byte >= 0x20 && byte < 0x80 && c != '"' && c != '\\';
}

// Returns the length of the multi-byte UTF-8 character that starts the text, or 0 if there is none.
std::size_t utf8_length(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes.front());
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > bytes.size()) return 0;
  std::uint32_t code = lead & (0x7fU >> length);
  for (const char c : bytes.substr(1, length - 1)) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte >> 6 != 2) return 0;
    code = code << 6 | (byte & 0x3fU);
  }
  constexpr std::array<std::uint32_t, 3> lowest{0x80, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xd800 && code < 0xe000;
  return code >= lowest.at(length - 2) && code <= 0x10ffff && !is_surrogate ? length : 0;
}

void append_utf8(std::string& out, std::uint32_t code) {
  constexpr std::array<std::uint32_t, 4> leads{0, 0xc0, 0xe0, 0xf0};
  const unsigned tail =
      unsigned{code >= 0x80} + unsigned{code >= 0x800} + unsigned{code >= 0x10000};
  out += static_cast<char>(leads.at(tail) | code >> (6 * tail));
  for (unsigned i = tail; i-- > 0;) out += static_cast<char>(0x80 | (code >> (6 * i) & 0x3f));
}

}  // namespace

void JsonReader::refuse() const { fail(kind_, "the JSON cannot be parsed at byte ", at_); }

char JsonReader::peek() {
  for (; at_ < json_.size(); ++at_) {
    const char c = json_[at_];
    if (c != ' ' && c != '\n' && c != '\r' && c != '\t') return c;
  }
  refuse();
}

void JsonReader::finish() {
  if (json_.find_first_not_of(" \n\r\t", at_) != std::string_view::npos) refuse();
}

void JsonReader::expect(char symbol) {
  if (peek() != symbol) refuse();
  ++at_;
}

void JsonReader::expect_type(char first, const char* type) {
  if (peek() != first) fail(kind_, "the value at byte ", at_, " is not of type ", type);
}

bool JsonReader::enter(char open, char close) {
  expect_type(open, open == '[' ? "array" : "object");
  ++at_;
  if (++depth_ > max_json_depth)
    fail(kind_, "the JSON is nested more than ", max_json_depth, " deep");
  return peek() != close || next(close);
}

bool JsonReader::next(char close) {
  const bool more = peek() == ',';
  expect(more ? ',' : close);
  if (!more) --depth_;
  return more;
}

std::string JsonReader::string() {
  expect_type('"', "string");
  std::string decoded;
  scan_string(&decoded);
  return decoded;
}

void JsonReader::scan_string(std::string* decoded) {
  expect('"');
  for (;;) {
    const std::size_t begin = at_;
    while (at_ < json_.size() && is_literal(json_[at_])) ++at_;
    if (at_ == json_.size()) refuse();
    const char stop = json_[at_];
    if (stop != '"' && stop != '\\') {
      const std::size_t length = utf8_length(json_.substr(at_));
      if (length == 0) refuse();
      at_ += length;
    }
    if (decoded != nullptr) decoded->append(json_.substr(begin, at_ - begin));
    if (stop == '"') break;
    if (stop == '\\') scan_escape(decoded);
  }
  ++at_;
}

std::uint32_t JsonReader::scan_code_unit() {
  const std::span<const char> escape = json_.substr(at_, 6);
  std::uint32_t unit = 0;
  const char* const end = escape.data() + escape.size();
  if (escape.size() < 6 || escape[0] != '\\' || escape[1] != 'u' ||
      std::from_chars(escape.data() + 2, end, unit, 16).ptr != end) {
    refuse();
  }
  at_ += escape.size();
  return unit;
}

void JsonReader::scan_escape(std::string* decoded) {
  constexpr std::string_view letters = "\"\\/bfnrt";
  constexpr std::string_view meanings = "\"\\/\b\f\n\r\t";
  if (at_ + 1 == json_.size()) refuse();
  if (const std::size_t index = letters.find(json_[at_ + 1]); index != std::string_view::npos) {
    at_ += 2;
    if (decoded != nullptr) *decoded += meanings[index];
    return;
  }
  std::uint32_t code = scan_code_unit();
  if (code >= 0xd800 && code < 0xe000) {
    const std::uint32_t low = scan_code_unit();
    if (code >= 0xdc00 || low < 0xdc00 || low >= 0xe000) refuse();
    code = 0x10000 + ((code - 0xd800) << 10) + (low - 0xdc00);
  }
  if (decoded != nullptr) append_utf8(*decoded, code);
}

void JsonReader::scan_number() {
  const std::size_t start = at_;
  const auto take = [this](char c) {
    const bool is_there = at_ < json_.size() && json_[at_] == c;
    if (is_there) ++at_;
    return is_there;
  };
  const auto take_digits = [this] {
    const std::size_t begin = at_;
    while (at_ < json_.size() && is_decimal_digit(json_[at_])) ++at_;
    if (at_ == begin) refuse();
  };
  take('-');
  if (!take('0')) take_digits();
  if (take('.')) take_digits();
  if (take('e') || take('E')) {
    const bool is_small = !take('+') && take('-');
    take_digits();
    double value = 0;
    if (!is_small && std::from_chars(&json_[start], &json_[at_ - 1] + 1, value).ec != std::errc())
      refuse();  // It is too large for a double.
  }
}

std::uint64_t JsonReader::count_up_to(std::uint64_t most) {
  const std::string_view json = skip();
  const std::span<const char> value = json;
  const char* const end = value.data() + value.size();
  std::uint64_t number = 0;
  const auto [stop, error] = std::from_chars(value.data(), end, number);
  if (stop != end || error != std::errc() || number > most)
    fail(kind_, json.substr(0, 40), " is not a size, index or count");
  return number;
}

// NOLINTBEGIN(misc-no-recursion): `enter` limits the depth
std::string_view JsonReader::skip() {
  const char first = peek();
  const std::size_t begin = at_;
  if (first == '"') {
    scan_string(nullptr);
  } else if (first == '[') {
    items([this] { skip(); });
  } else if (first == '{') {
    for (bool more = enter('{', '}'); more; more = next('}')) {
      scan_string(nullptr);
      expect(':');
      skip();
    }
  } else if (first == '-' || is_decimal_digit(first)) {
    scan_number();
  } else {
    for (const std::string_view word : {"null", "true", "false"}) {
      if (json_.substr(begin).starts_with(word)) at_ += word.size();
    }
    if (at_ == begin) refuse();
  }
  return json_.substr(begin, at_ - begin);
}
// NOLINTEND(misc-no-recursion)

void append_json_string(std::string& out, std::string_view value) {
  out += '"';
  std::size_t copied = 0;
  for (std::size_t at = 0; at < value.size();) {
    const auto byte = static_cast<unsigned char>(value[at]);
    if (is_literal(value[at])) {
      ++at;
    } else if (byte >= 0x80) {
      const std::size_t length = utf8_length(value.substr(at));
      if (length == 0) fail(Kind::invalid, "the name '", value, "' is not UTF-8");
      at += length;
    } else {
      out.append(value.substr(copied, at - copied)) += '\\';
      if (byte < 0x20) out += byte < 0x10 ? "u000" : "u001";
      out += byte < 0x20 ? "0123456789abcdef"[byte & 15] : value[at];
      copied = ++at;
    }
  }
  out.append(value.substr(copied)) += '"';
}

void append_json_numbers(std::string& out, std::span<const std::int64_t> values) {
  out += '[';
  for (const std::int64_t& value : values) {
    if (&value != values.data()) out += ',';
    append_json_number(out, value);
  }
  out += ']';
}

}  // namespace headrace
