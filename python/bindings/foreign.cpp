// Opens another tool's files, whose metadata headrace._foreign has parsed.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "checkpoint/restore/foreign_source.h"

namespace headrace::python {
namespace {

// These have the members of the classes in headrace._foreign._manifest.
using ForeignPiece = std::tuple<std::size_t, std::uint64_t, Dims, Dims>;
using ForeignTensor = std::tuple<std::string, std::string, Dims, std::vector<ForeignPiece>>;
using ForeignEntry = std::tuple<std::string, std::string, std::vector<ForeignTensor>>;
using ForeignCrc = std::tuple<std::uint64_t, std::uint64_t, std::uint32_t>;
using ForeignLocation = std::tuple<std::uint64_t, Dims, std::optional<ForeignCrc>>;

PieceLocation call_locator(const nb::callable& locate, const StoredPiece& piece) {
  const nb::gil_scoped_acquire gil;
  try {
    auto [offset, strides, crc] = nb::cast<ForeignLocation>(locate(piece.offset));
    PieceLocation location{offset, std::move(strides)};
    if (crc) location.checksum = {std::get<0>(*crc), std::get<1>(*crc), std::get<2>(*crc)};
    return location;
  } catch (nb::python_error& error) {
    rethrow_as_native(error);
  }
}

std::unique_ptr<Checkpoint> open_foreign(const Path& folder, std::int64_t step,
                                         const std::vector<std::pair<Path, std::uint64_t>>& files,
                                         std::vector<ForeignEntry> entries,
                                         const nb::bytes& embedded, const nb::callable& locate) {
  Manifest manifest;
  manifest.summary.step = step;
  for (const auto& [name, bytes] : files)
    manifest.files.push_back({.name = name, .data_bytes = bytes});
  for (auto& [entry_name, tree, tensors] : entries) {
    EntryRecord& entry = manifest.entries.emplace_back(std::move(entry_name));
    entry.trees.push_back({std::move(tree)});
    for (auto& [name, dtype, whole, pieces] : tensors) {
      TensorRecord& tensor =
          entry.tensors.emplace_back(std::move(name), parse_dtype(dtype), std::move(whole));
      for (auto& [file, id, origin, shape] : pieces)
        tensor.pieces.push_back({file, id, std::move(origin), std::move(shape)});
    }
  }
  // Only Python destroys the checkpoint, so the GIL is held when the locator goes.
  return std::make_unique<Checkpoint>(
      foreign_source(folder, std::move(manifest), {embedded.c_str(), embedded.size()},
                     [locate](const StoredPiece& piece) { return call_locator(locate, piece); }));
}

}  // namespace

void bind_foreign(nb::module_& module) { module.def("open_foreign", &open_foreign); }

}  // namespace headrace::python
