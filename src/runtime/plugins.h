// Loads plug-ins: shared libraries that provide a back end or a device's collectives. They are
// never unloaded.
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

  // Returns the exported function of that name, or null if there is none.
  template <typename Function>
  Function* entry(const char* symbol) const {
    return reinterpret_cast<Function*>(address_of(symbol));
  }

 private:
  [[nodiscard]] void* address_of(const char* symbol) const;
};

// Holds the requirements for a C function table that begins with its own size.
struct TableRules {
  std::string_view called;  // This is the table's name in error messages.
  std::string_view type;
  std::string_view header;
  std::size_t abi;
  std::size_t required_bytes;
};

// Throws unless the table has the expected ABI version and is long enough for the required entries.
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

// Returns the loaded plug-ins. The first call loads those in HEADRACE_PLUGINS.
std::vector<Plugin> plugins();

// Returns the reasons why plug-ins in HEADRACE_PLUGINS were refused, as a suffix for an error
// message. It is empty if none was refused.
std::string refused_plugins();

}  // namespace headrace
