#include "checkpoint/tier/node_discovery.h"

#include <algorithm>
#include <charconv>
#include <tuple>

#include "base/errors.h"

namespace headrace {

int lowest_rank_sharing(const Path& folder, const std::string& token, Coordinator& coordinator,
                        const std::string& call) {
  const Storage& storage = storage_for(folder);
  const std::string_view of_any_job = "rank-";
  const std::string prefix = text(of_any_job, token, "-");
  int lowest = coordinator.rank();
  const auto leave_name = [&] {
    storage.refuse_dangling_link(folder);
    storage.make_folders(folder);
    if (coordinator.size() > 1) storage.make_folder(folder / text(prefix, coordinator.rank()));
  };
  std::vector<std::string> names;
  coordinator.check_all(call, attempt(leave_name));
  coordinator.check_all(call, attempt([&] { names = storage.list(folder); }));

  for (const std::string& name : names) {
    if (!name.starts_with(prefix)) continue;
    int rank = lowest;
    std::ignore = std::from_chars(name.data() + prefix.size(), name.data() + name.size(), rank);
    lowest = std::min(lowest, rank);
  }
  const auto remove_names = [&] {
    for (const std::string& name : names) {
      if (lowest == coordinator.rank() && name.starts_with(of_any_job))
        storage.remove(folder / name);
    }
  };
  coordinator.check_all(call, attempt(remove_names));
  return lowest;
}

}  // namespace headrace
