// The rules of a checkpoint directory, for the trainers and the command, whose folders have other
// names than a checkpointer's.
#include "checkpoint/repository/step_folders.h"

#include <fcntl.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "bindings.h"
#include "checkpoint/repository/retention.h"
#include "checkpoint/repository/unlisted.h"
#include "storage/mount.h"

namespace headrace::python {
namespace {

std::vector<Listed> as_listed(const Path& directory, const std::vector<Summary>& summaries) {
  std::vector<Listed> listed;
  listed.reserve(summaries.size());
  for (const Summary& each : summaries) {
    listed.push_back({each.step, {}, std::make_shared<Summary>(each)});
  }
  mark_abandoned(directory, listed);
  return listed;
}

std::vector<bool> abandoned_among(const Path& directory, const std::vector<Summary>& summaries) {
  std::vector<bool> flags;
  for (const Listed& each : as_listed(directory, summaries)) flags.push_back(each.abandoned);
  return flags;
}

std::optional<std::ptrdiff_t> last_good_among(const Path& directory,
                                              const std::vector<Summary>& summaries) {
  const std::vector<Listed> listed = as_listed(directory, summaries);
  const Listed* good = listed.empty() ? nullptr : last_good(listed, summaries.back());
  return good == nullptr ? std::nullopt : std::optional(good - listed.data());
}

nb::list unlisted_rows(const Path& directory) {
  constexpr std::array types{"incomplete", "leftover", "renamed", "foreign"};
  nb::list rows;
  for (const auto& [type, path, step, problem] : find_unlisted(directory)) {
    rows.append(nb::make_tuple(types.at(static_cast<std::size_t>(type)), path, step,
                               nb::steal(PyUnicode_DecodeFSDefault(problem.c_str()))));
  }
  return rows;
}

void sync_path(const Path& path) {
  if (std::error_code unknown; is_directory(path, unknown)) return sync_folder(path);
  File(path, O_RDONLY).finish();
}

bool await_name(const Path& path) {
  const auto is_visible = [&](std::chrono::nanoseconds slice) {
    return await_visible([&] { return status_of(path).has_value(); }, slice);
  };
  return wait_interruptibly(is_visible, longest_stale_view.count());
}

}  // namespace

void bind_directory(nb::module_& module) {
  nb::class_<DirectoryLock>(module, "DirectoryLock")
      .def(nb::init<Path, Path>(), WithoutGil())
      .def("is_held", &DirectoryLock::is_held, WithoutGil())
      .def("renew", &DirectoryLock::renew, WithoutGil())
      .def("release", &DirectoryLock::release, WithoutGil());

  module.def("abandoned", &abandoned_among, WithoutGil());
  module.def("last_good", &last_good_among, WithoutGil());
  module.def(
      "record_rollback",
      [](const Path& private_path, const std::vector<Summary>& summaries) {
        record_rollback(private_path, summaries.at(summaries.size() - 1),
                        as_listed(private_path.parent_path(), summaries));
      },
      WithoutGil());
  module.def("unlisted", &unlisted_rows);
  module.def("refuse_url", [](const nb::bytes& path) { refuse_url(path.c_str()); });
  module.def("sync", &sync_path, WithoutGil());
  module.def("remove_tree", &remove_tree, WithoutGil());
  module.def("await_name", &await_name);
}

}  // namespace headrace::python
