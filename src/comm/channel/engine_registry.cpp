#include "comm/channel/engine_registry.h"

#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "base/process.h"
#include "comm/table/table_engine_factory.h"

namespace headrace {
namespace {

struct EngineRegistry {
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<EngineFactory>> by_backend{{"cuda", nccl_engine_factory()},
                                                                   {"hip", nccl_engine_factory()}};
};

}  // namespace

void register_engine_factory(std::string_view backend, std::shared_ptr<EngineFactory> factory) {
  auto& registry = per_process<EngineRegistry>();
  const std::scoped_lock lock(registry.mutex);
  registry.by_backend[std::string(backend)] = std::move(factory);
}

std::shared_ptr<EngineFactory> engine_factory_of(Device device) {
  auto& registry = per_process<EngineRegistry>();
  const std::scoped_lock lock(registry.mutex);
  auto& factory = registry.by_backend[device.backend().name];
  if (!factory) factory = plugin_engine_factory(device);
  return factory;
}

}  // namespace headrace
