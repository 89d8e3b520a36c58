// Converts a tree of nodes to JSON text, and back.
//
// In memory a shared container is one node in several places. In the text it is
// {"shared": label, "value": node} at the first of them, and {"shared": label} at the others.
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "checkpoint/format/json_text.h"
#include "nodes.h"

namespace headrace::python {
namespace {

// The text is the same as that of Python's `json`, because it is also the name of an entry whose
// key is not a string.
class TreeWriter {
 public:
  explicit TreeWriter(const nb::dict& labels) : labels_(labels) {}

  [[nodiscard]] nb::object text() const { return nb::str(out_.data(), out_.size()); }

  void write(PyObject* node) {
    if (PyUnicode_Check(node)) return write_string(node);
    if (node == Py_None) return put("null");
    if (PyBool_Check(node)) return put(node == Py_True ? "true" : "false");
    if (PyLong_Check(node)) return write_integer(node);
    if (PyFloat_Check(node)) return write_float(PyFloat_AS_DOUBLE(node));
    const nb::handle label = label_of(node, labels_);
    if (!label.is_valid()) return write_members(node);
    put(R"({"shared":)");
    write_string(label.ptr());
    if (written_.insert(label.ptr()).second) {
      put(R"(,"value":)");
      write_members(node);
    }
    out_ += '}';
  }

 private:
  void put(std::string_view part) { out_ += part; }

  void write_members(PyObject* node) {
    const RecursionLevel level;
    const bool is_object = PyDict_Check(node);
    out_ += is_object ? '{' : '[';
    const std::size_t start = out_.size();
    if (is_object) {
      PyObject* key = nullptr;
      PyObject* item = nullptr;
      for (Py_ssize_t position = 0; PyDict_Next(node, &position, &key, &item) != 0;) {
        if (!PyUnicode_Check(key)) throw nb::type_error("the name of a node's member is no string");
        if (out_.size() > start) out_ += ',';
        write_string(key);
        out_ += ':';
        write(item);
      }
    } else if (PyList_Check(node) || PyTuple_Check(node)) {
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(node); ++i) {
        if (i > 0) out_ += ',';
        write(PySequence_Fast_GET_ITEM(node, i));
      }
    } else {
      PyErr_Format(PyExc_TypeError, "JSON has no value of the type %s", Py_TYPE(node)->tp_name);
      throw nb::python_error();
    }
    out_ += is_object ? '}' : ']';
  }

  void write_integer(PyObject* node) {
    int overflow = 0;
    const long long number = PyLong_AsLongLongAndOverflow(node, &overflow);
    if (overflow != 0) return put(nb::str(checked(PyNumber_ToBase(node, 10))).c_str());
    char digits[24];
    out_.append(digits, std::to_chars(digits, std::end(digits), number).ptr);
  }

  void write_float(double number) {
    if (!std::isfinite(number)) throw nb::value_error("JSON has no NaN or infinity");
    const bool is_fixed = number == 0 || (std::abs(number) >= 1e-4 && std::abs(number) < 1e16);
    const auto format = is_fixed ? std::chars_format::fixed : std::chars_format::scientific;
    char digits[40];
    out_.append(digits, std::to_chars(digits, std::end(digits), number, format).ptr);
    if (is_fixed && number == std::trunc(number)) put(".0");
  }

  void write_string(PyObject* string) {
    const auto is_literal = [](Py_UCS4 c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
    const Py_ssize_t length = PyUnicode_GET_LENGTH(string);
    const auto width = PyUnicode_KIND(string);
    const auto* const data = static_cast<const Py_UCS1*>(PyUnicode_DATA(string));
    out_ += '"';
    if (width == PyUnicode_1BYTE_KIND && std::all_of(data, data + length, is_literal)) {
      out_.append(reinterpret_cast<const char*>(data), static_cast<std::size_t>(length));
    } else {
      for (Py_ssize_t i = 0; i < length; ++i) {
        const Py_UCS4 c = PyUnicode_READ(width, data, i);
        is_literal(c) ? out_.push_back(static_cast<char>(c)) : write_escape(c);
      }
    }
    out_ += '"';
  }

  void write_escape(Py_UCS4 c) {
    constexpr std::string_view escaped = "\"\\\b\f\n\r\t";
    if (c > 0xffff) {
      write_escape(Py_UNICODE_HIGH_SURROGATE(c));
      return write_escape(Py_UNICODE_LOW_SURROGATE(c));
    }
    out_ += '\\';
    if (const auto at = escaped.find(static_cast<char>(c)); c < 128 && at != std::string::npos) {
      return out_.push_back("\"\\bfnrt"[at]);
    }
    out_ += 'u';
    for (int shift = 12; shift >= 0; shift -= 4) out_ += "0123456789abcdef"[c >> shift & 15];
  }

  const nb::dict& labels_;
  std::unordered_set<PyObject*> written_;  // The labels whose nodes have been written.
  std::string out_;
};

class TreeParser {
 public:
  explicit TreeParser(std::string_view text) : at_(text.data()), end_(at_ + text.size()) {}

  // Returns the tree, and its shared nodes by their labels.
  nb::tuple run() {
    const nb::object tree = parse(0);
    if (peek() != '\0' || at_ != end_) refuse();
    return nb::make_tuple(tree, shared_);
  }

 private:
  [[noreturn]] static void refuse() { throw nb::value_error("the tree is not valid JSON"); }

  // Skips white space, and returns the next character, or a null at the end.
  char peek() {
    while (at_ != end_ && (*at_ == ' ' || *at_ == '\n' || *at_ == '\t' || *at_ == '\r')) ++at_;
    return at_ == end_ ? '\0' : *at_;
  }

  bool take(char expected) {
    const bool found = peek() == expected;
    if (found) ++at_;
    return found;
  }

  void expect(char expected) {
    if (!take(expected)) refuse();
  }

  nb::object parse(std::size_t depth) {
    if (depth > max_json_depth) throw nb::value_error("the tree is nested too deeply");
    switch (peek()) {
      case '"':
        return parse_string(false);
      case '[':
        return parse_array(depth + 1);
      case '{':
        return parse_object(depth + 1);
      case 'n':
        return parse_word("null", Py_None);
      case 't':
        return parse_word("true", Py_True);
      case 'f':
        return parse_word("false", Py_False);
      default:
        return parse_number();
    }
  }

  nb::object parse_word(std::string_view word, PyObject* value) {
    if (!std::string_view(at_, end_).starts_with(word)) refuse();
    at_ += word.size();
    return nb::borrow(value);
  }

  nb::object parse_array(std::size_t depth) {
    expect('[');
    const std::size_t first = items_.size();
    if (!take(']')) {
      do {
        items_.push_back(parse(depth));
      } while (take(','));
      expect(']');
    }
    nb::object list = checked(PyList_New(static_cast<Py_ssize_t>(items_.size() - first)));
    for (std::size_t i = first; i < items_.size(); ++i) {
      PyList_SET_ITEM(list.ptr(), static_cast<Py_ssize_t>(i - first), items_[i].release().ptr());
    }
    items_.resize(first);
    return list;
  }

  nb::object parse_object(std::size_t depth) {
    static const nb::handle shared = interned("shared");
    expect('{');
    nb::object object = checked(PyDict_New());
    if (take('}')) return object;
    nb::object label;
    do {
      const nb::object name = parse_string(true);
      expect(':');
      const nb::object member = parse(depth);
      if (name.is(shared) && PyUnicode_CheckExact(member.ptr())) label = member;
      checked(PyDict_SetItem(object.ptr(), name.ptr(), member.ptr()));
    } while (take(','));
    expect('}');
    if (!label.is_valid()) return object;

    if (const nb::handle value = lookup(object, nb::str("value")); value.is_valid()) {
      shared_[label] = value;
    }
    const nb::handle node = lookup(shared_, label);
    if (!node.is_valid()) throw nb::value_error("a shared container is used before its value");
    return nb::borrow(node);
  }

  nb::object parse_number() {
    const char* const start = at_;
    std::int64_t integer = 0;
    const auto [after, error] = std::from_chars(start, end_, integer);
    if (error == std::errc::invalid_argument) refuse();
    at_ = after;
    if (at_ == end_ || (*at_ != '.' && *at_ != 'e' && *at_ != 'E')) {
      if (error == std::errc()) return checked(PyLong_FromLongLong(integer));
      return checked(PyLong_FromString(std::string(start, at_).c_str(), nullptr, 10));
    }
    double number = 0;
    const auto parsed = std::from_chars(start, end_, number);
    at_ = parsed.ptr;
    if (parsed.ec == std::errc()) return checked(PyFloat_FromDouble(number));
    // Some libraries take a subnormal number to be out of range.
    return checked(PyFloat_FromString(nb::str(start, static_cast<std::size_t>(at_ - start)).ptr()));
  }

  nb::object parse_string(bool is_name) {
    expect('"');
    const char* const start = at_;
    std::size_t hash = 0;
    bool is_simple = true;
    for (; at_ < end_ && *at_ != '"'; ++at_) {
      hash = hash * 31 + static_cast<unsigned char>(*at_);
      if (*at_ == '\\' || (*at_ & 0x80) != 0) is_simple = false;
      if (*at_ == '\\' && at_ + 1 < end_) ++at_;
    }
    const std::string_view content(start, at_);
    expect('"');
    if (!is_simple) return unescaped({start, at_});

    // Most strings are keys that repeat, and sharing those saves both the copy and the hash.
    nb::object& cached = (is_name ? names_ : strings_)[hash % strings_.size()];
    if (cached.is_valid() &&
        content == std::string_view(static_cast<const char*>(PyUnicode_DATA(cached.ptr())),
                                    static_cast<std::size_t>(PyUnicode_GET_LENGTH(cached.ptr())))) {
      return cached;
    }
    PyObject* string = checked(PyUnicode_New(std::ssize(content), 127)).release().ptr();
    std::ranges::copy(content, static_cast<char*>(PyUnicode_DATA(string)));
    if (is_name) PyUnicode_InternInPlace(&string);
    return cached = nb::steal(string);
  }

  // `quoted` ends with the string's closing quote.
  nb::object unescaped(std::string_view quoted) {
    if (!scan_.is_valid()) scan_ = nb::module_::import_("json.decoder").attr("scanstring");
    return scan_(nb::str(quoted.data(), quoted.size()), 0)[0];
  }

  const char* at_;
  const char* end_;
  nb::dict shared_;
  std::vector<nb::object> items_;  // The items of the lists that are open, outermost first.
  std::array<nb::object, 256> names_;
  std::array<nb::object, 256> strings_;
  nb::object scan_;
};

}  // namespace

nb::object tree_text(nb::handle tree, const nb::dict& labels) {
  TreeWriter writer(labels);
  writer.write(tree.ptr());
  return writer.text();
}

void bind_tree_text(nb::module_& module) {
  module.def("to_json", &tree_text, nb::arg().none(), nb::arg() = nb::dict());
  module.def("parse_tree", [](std::string_view text) { return TreeParser(text).run(); });
}

}  // namespace headrace::python
