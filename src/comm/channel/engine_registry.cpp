#include "comm/channel/engine_registry.h"

#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "base/process.h"
#include "comm/table/table_engine_factory.h"

namespace headrace {
namespace {

struct Fabrics {
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<Fabric>> by_backend{{"cuda", nccl_fabric()},
                                                            {"hip", nccl_fabric()}};
};

}  // namespace

void register_fabric(std::string_view backend, std::shared_ptr<Fabric> fabric) {
  auto& fabrics = per_process<Fabrics>();
  const std::scoped_lock lock(fabrics.mutex);
  fabrics.by_backend[std::string(backend)] = std::move(fabric);
}

std::shared_ptr<Fabric> fabric_of(Device device) {
  auto& fabrics = per_process<Fabrics>();
  const std::scoped_lock lock(fabrics.mutex);
  auto& fabric = fabrics.by_backend[device.backend().name];
  if (!fabric) fabric = plugged_fabric(device);
  return fabric;
}

}  // namespace headrace
