#include "runtime/plugins.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <sstream>

#include "base/errors.h"
#include "headrace/device.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

class Plugins {
 public:
  void load(const fs::path& path) {
    const std::scoped_lock lock(mutex_);
    // The path is made absolute, since dlopen would search the system's libraries for a bare name.
    const Plugin plugin{path, dlopen(fs::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL)};
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps this message for each thread
    if (plugin.library == nullptr) refuse(path, dlerror());
    if (std::ranges::count(loaded_, plugin.library, &Plugin::library) > 0) return;
    try {
      if (auto* entry = plugin.entry<const hr_backend*()>("headrace_backend")) {
        const hr_backend* table = entry();
        if (table == nullptr) fail(Kind::invalid, "its headrace_backend gave no table");
        register_backend(*table);
      } else if (plugin.entry<void()>("headrace_collectives") == nullptr) {
        fail(Kind::invalid, "it exports neither headrace_backend nor headrace_collectives");
      }
    } catch (const Error& error) {
      refuse(path, error.what());
    }
    loaded_.push_back(plugin);
  }

  std::pair<std::vector<Plugin>, std::string> all() {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(has_read_environment_, true)) {
      const char* listed = std::getenv("HEADRACE_PLUGINS");
      std::istringstream paths(listed != nullptr ? listed : "");
      for (std::string path; std::getline(paths, path, ':');) try_loading(path);
    }
    return {loaded_, refusals_};
  }

 private:
  [[noreturn]] static void refuse(const fs::path& path, const std::string& why) {
    fail(Kind::device, "the plug-in ", path.native(), " is refused: ", why);
  }

  void try_loading(const std::string& path) {
    const char* home = std::getenv("HOME");
    try {
      if (!path.empty())
        load(path.starts_with("~/") && home != nullptr ? home + path.substr(1) : path);
    } catch (const Error& error) {
      refusals_ += text("; ", error.what());
    }
  }

  std::recursive_mutex mutex_;
  bool has_read_environment_ = false;
  std::vector<Plugin> loaded_;
  std::string refusals_;
};

// A forked child shares this object, since it keeps its parent's libraries. The object is never
// destroyed, since threads may outlive `main`.
Plugins& all_plugins() {
  static auto* const all = new Plugins;
  return *all;
}

}  // namespace

void* Plugin::address_of(const char* symbol) const { return dlsym(library, symbol); }

void load_plugin(const std::filesystem::path& path) { all_plugins().load(path); }

std::vector<Plugin> plugins() { return all_plugins().all().first; }

std::string refused_plugins() { return all_plugins().all().second; }

}  // namespace headrace
