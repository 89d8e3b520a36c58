// The calls of Storage that headrace._base._paths.Url is built on.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "../bindings.h"
#include "storage/url.h"

namespace headrace::python {
namespace {

// A CachedLookups for a `with` block.
struct PyCachedLookups {
  std::optional<CachedLookups> scope;
};

nb::object status_row(const Path& path) {
  const auto status = [&] {
    const nb::gil_scoped_release released;
    return storage_for(path).status(path);
  }();
  if (!status) return nb::none();
  return nb::make_tuple(status->is_regular, status->inode, status->bytes, status->modified);
}

nb::bytes read_range(const RandomAccessFile& file, std::uint64_t offset, std::size_t bytes) {
  std::string data(bytes, '\0');
  {
    const nb::gil_scoped_release released;
    data.resize(file.read(data.data(), bytes, offset));
  }
  return nb::bytes(data.data(), data.size());
}

void replace_file(const Path& path, const nb::bytes& content) {
  const std::string_view bytes(content.c_str(), content.size());
  const nb::gil_scoped_release released;
  const auto file = storage_for(path).create(path, bytes.size(), Io::buffered);
  if (bytes.empty()) storage_for(path).remove(path);
  file->write(bytes.data(), bytes.size(), 0);
  file->finish(bytes.size());
}

void copy_between_stores(const Path& from, const Path& to) {
  const auto source = storage_for(from).open(from);
  const std::uint64_t bytes = source->size().value_or(0);
  const auto target = storage_for(to).create(to, bytes, Io::buffered);
  std::string part(std::min(bytes, upload_part_bytes(0)), '\0');
  for (std::uint64_t at = 0; at < bytes; at += part.size())
    target->write(part.data(), source->read(part.data(), part.size(), at), at);
  target->finish(bytes);
}

}  // namespace

nb::object to_python(const Path& path) {
  if (!is_url(path)) return nb::cast(path);
  return nb::module_::import_("headrace._base._paths")
      .attr("Url")(nb::steal(PyUnicode_DecodeFSDefault(path.c_str())));
}

void bind_paths(nb::module_& module) {
  module.def("is_url", [](const nb::bytes& path) { return is_url(path.c_str()); });
  module.def("refuse_url", [](const nb::bytes& path) { refuse_url(path.c_str()); });
  module.def("absolute_location",
             [](const nb::bytes& path) { return to_python(absolute_location(path.c_str())); });

  nb::class_<PyCachedLookups>(module, "CachedLookups")
      .def(nb::init<>())
      .def("__enter__", [](PyCachedLookups& self) { self.scope.emplace(); })
      .def("__exit__", [](PyCachedLookups& self, const nb::args&) { self.scope.reset(); })
      .def_static("renew", &CachedLookups::renew);

  nb::class_<RandomAccessFile>(module, "StoredFile")
      .def("size", &RandomAccessFile::size)
      .def("read", &read_range);
  module.def(
      "open_file", [](const Path& path) { return storage_for(path).open(path); }, WithoutGil());
  module.def("replace_file", &replace_file);
  module.def(
      "create_file",
      [](const Path& path, const std::string& text) { storage_for(path).write_file(path, text); },
      WithoutGil());
  module.def(
      "remove_tree", [](const Path& path) { storage_for(path).remove_tree(path); }, WithoutGil());
  module.def("copy_file", &copy_between_stores, WithoutGil());
  module.def("status", &status_row);
  module.def(
      "is_link", [](const Path& path) { return storage_for(path).type(path) == FileType::symlink; },
      WithoutGil());
  module.def(
      "resolve", [](const Path& path) { return storage_for(path).resolve(path).native(); },
      WithoutGil());
  module.def(
      "names_in", [](const Path& folder) { return storage_for(folder).list(folder); },
      WithoutGil());
  module.def(
      "prefetch",
      [](const std::vector<Path>& paths) {
        if (!paths.empty()) storage_for(paths.front()).prefetch(paths);
      },
      WithoutGil());
}

}  // namespace headrace::python
