#include "comm/table/table_engine_factory.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <string>
#include <vector>

#include "base/errors.h"
#include "comm/table/table_engine.h"
#include "runtime/plugins.h"

namespace headrace {
namespace {

class TableEngineFactory final : public EngineFactory {
 public:
  explicit TableEngineFactory(const hr_collectives& table) : table_(table) {}

  std::string unique_id(Device device) override {
    std::string unique_id(HR_TICKET_BYTES, '\0');
    check_call(table_, device, table_.ticket(device.index(), unique_id.data()));
    return unique_id;
  }

  std::unique_ptr<Engine> open(Device device, const std::string& unique_id, int rank, int size,
                               CallContext& context) override {
    if (unique_id.size() != HR_TICKET_BYTES) {
      fail(Kind::invalid, table_.name, " needs a unique id of ", HR_TICKET_BYTES, " bytes, not ",
           unique_id.size());
    }
    return table_engine(TableCommunicator::open(table_, device, unique_id, rank, size, context));
  }

 private:
  hr_collectives table_;
};

hr_collectives checked_copy(const hr_collectives& given) {
  check_table(given, {"table of collectives", "hr_collectives", "collectives.h", HR_COLLECTIVES_ABI,
                      offsetof(hr_collectives, broadcast)});
  hr_collectives table{};
  std::memcpy(&table, &given, std::min(given.size, sizeof table));
  const auto require = [](auto entry, const char* name) {
    if (entry == nullptr) fail(Kind::invalid, "its table of collectives lacks `", name, "`");
  };
  require(table.name, "name");
  require(table.backend, "backend");
  require(table.last_error, "last_error");
  require(table.ticket, "ticket");
  require(table.open, "open");
  require(table.close, "close");
  require(table.abort, "abort");
  require(table.exchange, "exchange");
  if (table.reduces != nullptr) {
    require(table.all_reduce, "all_reduce");
    require(table.reduce, "reduce");
  }
  return table;
}

// Returns a factory from the first loaded plug-in that has collectives for `backend`, or null. It
// appends to `refusals` the reason for each plug-in whose table is invalid.
std::shared_ptr<EngineFactory> loaded_engine_factory(std::string_view backend,
                                                     std::string& refusals) {
  for (const Plugin& plugin : plugins()) {
    auto* entry = plugin.entry<const hr_collectives*()>("headrace_collectives");
    if (entry == nullptr) continue;
    try {
      const hr_collectives* table = entry();
      if (table == nullptr) fail(Kind::invalid, "its headrace_collectives gave no table");
      if (checked_copy(*table).backend == backend) return table_engine_factory(*table);
    } catch (const Error& error) {
      refusals += text("; the plug-in ", plugin.path.native(), " is refused: ", error.what());
    }
  }
  return nullptr;
}

// Returns the folders to search for plug-ins: that of the Python module or program that contains
// this code, and the one in which they were built.
std::vector<std::filesystem::path> plugin_folders() {
  static const char anchor = 0;
  Dl_info found{};
  std::filesystem::path binary = dladdr(&anchor, &found) != 0 ? found.dli_fname : "";
  if (!binary.is_absolute()) binary = "/proc/self/exe";
  std::error_code unknown;
  std::vector folders{std::filesystem::canonical(binary, unknown).parent_path()};
  if (unknown) folders.clear();
#ifdef HEADRACE_PLUGIN_DIR
  folders.emplace_back(HEADRACE_PLUGIN_DIR);
#endif
  return folders;
}

}  // namespace

std::shared_ptr<EngineFactory> table_engine_factory(const hr_collectives& table) {
  return std::make_shared<TableEngineFactory>(checked_copy(table));
}

std::shared_ptr<EngineFactory> plugin_engine_factory(Device device) {
  const std::string_view backend = device.backend().name;
  const std::string file = text("libheadrace_", backend, "_collectives.so");
  std::string refusals;
  if (auto factory = loaded_engine_factory(backend, refusals)) return factory;
  for (const auto& folder : plugin_folders()) {
    if (std::error_code unknown; !std::filesystem::exists(folder / file, unknown)) continue;
    load_plugin(folder / file);
    refusals.clear();
    if (auto factory = loaded_engine_factory(backend, refusals)) return factory;
  }
  fail(Kind::device, "there is no collective library for ", device.name(), ": no plug-in in ",
       "HEADRACE_PLUGINS has one, nor does a ", file, " beside headrace", refusals,
       refused_plugins());
}

}  // namespace headrace
