#include "checkpoint/restore/verifier.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <set>

#include "bindings.h"
#include "checkpoint/repository/step_reading.h"
#include "checkpoint/safetensors.h"

namespace headrace::python {
namespace {

// Into how many parts each axis is cut.
std::vector<std::size_t> cuts_of(const TensorRecord& tensor) {
  std::vector<std::size_t> cuts;
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    std::set<std::int64_t> starts{0};
    for (const StoredPiece& piece : tensor.pieces) starts.insert(piece.origin[axis]);
    cuts.push_back(starts.size());
  }
  return cuts;
}

// A large job has millions of pieces, so Python gets only their pattern, and where the first is.
nb::tuple row_of(const TensorRecord& tensor) {
  nb::object place = nb::none();
  if (!tensor.pieces.empty())
    place = nb::make_tuple(tensor.pieces.front().file, tensor.pieces.front().offset);
  return nb::make_tuple(tensor.name, name_of(tensor.dtype), tensor.shape,
                        Tensor::over(nullptr, tensor.dtype, tensor.shape).bytes(), cuts_of(tensor),
                        place, tensor.ranks);
}

nb::list entry_rows(const Inspection& self) {
  nb::list rows;
  for (const EntryRecord& entry : self.manifest().entries) {
    nb::list trees;
    nb::list tensors;
    for (const TreeRecord& tree : entry.trees) trees.append(nb::make_tuple(tree.json, tree.ranks));
    for (const TensorRecord& tensor : entry.tensors) tensors.append(row_of(tensor));
    rows.append(nb::make_tuple(entry.name, trees, tensors));
  }
  return rows;
}

nb::list file_rows(const Inspection& self) {
  nb::list rows;
  for (const FileRecord& file : self.manifest().files) {
    rows.append(
        nb::make_tuple(file.name, file.header_bytes + file.data_bytes, file.header_bytes == 0));
  }
  return rows;
}

nb::list fault_rows(Inspection& self, const nb::callable& advance) {
  const std::vector<Fault> faults = [&] {
    const nb::gil_scoped_release released;
    return self.verify([&](std::uint64_t bytes) {
      const nb::gil_scoped_acquire gil;
      advance(bytes);
    });
  }();
  nb::list rows;
  for (const Fault& fault : faults) {
    nb::list problems;
    for (const std::string& problem : fault.problems)
      problems.append(nb::steal(PyUnicode_DecodeFSDefault(problem.c_str())));
    rows.append(nb::make_tuple(fault.file, fault.is_damage, problems, fault.tensors));
  }
  return rows;
}

}  // namespace

void bind_inspection(nb::module_& module) {
  nb::class_<Summary>(module, "Summary")
      .def_ro("nan", &Summary::nan)
      .def_ro("version", &Summary::version)
      .def_ro("step", &Summary::step)
      .def_ro("sequence", &Summary::sequence)
      .def_ro("ranks", &Summary::ranks)
      .def_ro("metrics", &Summary::metrics);

  nb::class_<Inspection>(module, "Inspection")
      .def(nb::init<const Path&>(), WithoutGil())
      .def_prop_ro("summary", [](const Inspection& self) { return self.manifest().summary; })
      .def("files", &file_rows)
      .def("entries", &entry_rows)
      .def("verify", &fault_rows)
      .def("read", [](Inspection& self, std::size_t file, const nb::callable& take) {
        self.read(file, [&](std::string_view data) { take(nb::bytes(data.data(), data.size())); });
      });

  module.def("summary_of", &summary_of, WithoutGil());
  module.def("has_our_manifest", &has_our_manifest, WithoutGil());
  module.def("looks_like_checkpoint", &looks_like_checkpoint, WithoutGil());
  module.def("export_header", [](const std::vector<std::string>& keys, const Views& likes) {
    SafetensorsHeader header(SafetensorsHeader::Use::exported);
    for (std::size_t i = 0; i < keys.size(); ++i) header.add(keys[i], likes.tensors.at(i));
    const std::string bytes = std::move(header).finish();
    return nb::bytes(bytes.data(), bytes.size());
  });
}

}  // namespace headrace::python
