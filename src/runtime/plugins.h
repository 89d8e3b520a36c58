// Shared libraries that bring a back end, or a device's collectives. They are never closed.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/errors.h"

namespace headrace {

struct Plugin {
  std::filesystem::path path;
  void* library;

  // Null if it does not export that.
  template <typename Function>
  Function* entry(const char* symbol) const {
    return reinterpret_cast<Function*>(address_of(symbol));
  }

 private:
  [[nodiscard]] void* address_of(const char* symbol) const;
};

// What a size-prefixed C table has to be.
struct TableRules {
  std::string_view called;  // in errors
  std::string_view type;
  std::string_view header;
  std::size_t abi;
  std::size_t required_bytes;
};

// Throws unless the table is of our ABI, and long enough for the required entries.
template <typename Table>
void check_table(const Table& table, const TableRules& rules) {
  if (table.size >= offsetof(Table, name) && table.abi != rules.abi) {
    fail(Kind::invalid, "its ", rules.called, " is too ", table.abi < rules.abi ? "old" : "new",
         ": it is of ABI ", table.abi, ", and this headrace takes ABI ", rules.abi,
         "; build it again with this ", rules.header);
  }
  if (table.size < rules.required_bytes || table.size % sizeof(void*) != 0) {
    fail(Kind::invalid, "its ", rules.called, " is too short: `size` is ", table.size,
         ", and the required entries take ", rules.required_bytes, " bytes; set it to sizeof(",
         rules.type, ")");
  }
}

// Those that have been loaded, after opening the ones in HEADRACE_PLUGINS if that is still to do.
std::vector<Plugin> plugins();

// Why some in HEADRACE_PLUGINS were refused, to end an error message with; or nothing.
std::string refused_plugins();

}  // namespace headrace
