// What the trainers and the command may ask about a directory. They change it only through a
// Checkpointer.
#include <fcntl.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "bindings.h"
#include "checkpoint/repository/aliases.h"
#include "checkpoint/repository/catalog.h"
#include "checkpoint/repository/pins.h"
#include "checkpoint/repository/unlisted.h"
#include "storage/mount.h"
#include "storage/posix_file.h"
#include "storage/url.h"

namespace headrace::python {
namespace {

nb::object text_with_paths(const std::string& message) {
  return nb::steal(PyUnicode_DecodeFSDefault(message.c_str()));
}

std::vector<bool> abandoned_among(const Path& directory,
                                  const std::vector<StepMetadata>& summaries) {
  std::vector<StepInfo> listed;
  listed.reserve(summaries.size());
  for (const StepMetadata& each : summaries)
    listed.push_back({each.step, {}, std::make_shared<StepMetadata>(each)});
  mark_abandoned(directory, listed);
  std::vector<bool> flags;
  flags.reserve(listed.size());
  for (const StepInfo& each : listed) flags.push_back(each.abandoned);
  return flags;
}

nb::list unlisted_rows(const Path& directory) {
  constexpr std::array types{"incomplete", "leftover", "renamed", "foreign"};
  nb::list rows;
  for (const auto& [type, path, step, problem] : find_unlisted(directory)) {
    rows.append(nb::make_tuple(types.at(static_cast<std::size_t>(type)), to_python(path), step,
                               text_with_paths(problem)));
  }
  return rows;
}

nb::object first_aliases(const Aliases& aliases, std::int64_t step) {
  const auto found = aliases.first_aliases(step);
  if (!found) return nb::none();
  nb::list names;
  for (const Path& name : *found) names.append(to_python(name));
  return names;
}

void sync_path(const Path& path) {
  if (is_url(path)) return;
  if (std::error_code unknown; is_directory(path, unknown))
    return storage_for(path).sync_folder(path);
  PosixFile(path, O_RDONLY).sync();
}

bool await_name(const Path& path) {
  const auto is_visible = [&](std::chrono::nanoseconds slice) {
    return await_visible([&] { return storage_for(path).status(path).has_value(); }, slice);
  };
  return wait_interruptibly(is_visible, longest_stale_view.count());
}

}  // namespace

void bind_directory(nb::module_& module) {
  nb::enum_<DirectoryFormat>(module, "DirectoryFormat")
      .value("steps", DirectoryFormat::steps)
      .value("hugging_face", DirectoryFormat::hugging_face);

  nb::class_<StepInfo>(module, "StepInfo")
      .def_ro("step", &StepInfo::step)
      .def_prop_ro("folder", [](const StepInfo& self) { return to_python(self.folder); })
      .def_ro("abandoned", &StepInfo::abandoned)
      .def_ro("is_stock", &StepInfo::is_stock)
      .def_prop_ro("sequence",
                   [](const StepInfo& self) { return self.summary ? self.summary->sequence : -1; })
      .def_prop_ro("problem", [](const StepInfo& self) {
        return text_with_paths(self.summary ? "" : self.damage);
      });
  nb::class_<Catalog>(module, "Catalog")
      .def("__init__",
           [](Catalog* self, const Path& directory, DirectoryFormat format) {
             new (self) Catalog(directory, NameFormat(format));
           })
      .def("list", &Catalog::list, WithoutGil());
  module.def(
      "list_steps",
      [](const Path& directory, DirectoryFormat format) {
        return Catalog(directory, NameFormat(format)).list();
      },
      WithoutGil());

  nb::class_<Aliases>(module, "Aliases")
      .def(nb::init<const Path&>())
      .def("first_aliases", &first_aliases)
      .def("is_copy", &Aliases::is_copy)
      .def("marked", &Aliases::marked);

  module.def("has_pin", &has_pin, WithoutGil());
  module.def("abandoned", &abandoned_among, WithoutGil());
  module.def("unlisted", &unlisted_rows);
  module.def("sync", &sync_path, WithoutGil());
  module.def("await_name", &await_name);
}

}  // namespace headrace::python
