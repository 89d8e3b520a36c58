#include "checkpoint/restore/verifier.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <set>

#include "base/errors.h"
#include "bindings.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/format/tiles.h"
#include "checkpoint/repository/step_reading.h"
#include "checkpoint/restore/cast.h"
#include "simd/kernels.h"

namespace headrace::python {
namespace {

// Returns the number of parts into which each axis is cut.
std::vector<std::size_t> cuts_of(const TensorRecord& tensor) {
  std::vector<std::size_t> cuts;
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    std::set<std::int64_t> starts{0};
    for (const StoredPiece& piece : tensor.pieces) {
      const std::int64_t end = piece.origin[axis] + covered_shape(piece)[axis];
      for (auto start = piece.origin[axis]; start < end; start += piece.shape[axis])
        starts.insert(start);
    }
    cuts.push_back(starts.size());
  }
  return cuts;
}

// Describes an entry as `rank` saved it, or as the first rank that has it did. A large job has
// millions of pieces, so Python gets only their pattern.
nb::object entry_row(CheckpointSource& self, const std::string& name, std::optional<int> rank) {
  Metadata& metadata = self.metadata();
  if (!rank) rank = metadata.first_rank_with(name);
  const auto entry = metadata.entry(name, *rank, false);
  if (!entry) return nb::none();
  nb::list tensors;
  for (const auto& [tensor, dtype, shape, id, per_rank] : entry->tensors) {
    tensors.append(nb::make_tuple(tensor, id, name_of(dtype), shape,
                                  Tensor::over(nullptr, dtype, shape).bytes(),
                                  cuts_of(metadata.tensor(id)), per_rank));
  }
  return nb::make_tuple(*rank, entry->per_rank, entry->tree, tensors);
}

nb::list file_rows(const CheckpointSource& self) {
  nb::list rows;
  for (const FileRecord& file : self.manifest().files) {
    if (file.name.empty()) continue;  // It holds a foreign checkpoint's embedded arrays.
    const bool is_attached = file.header_bytes == 0 && !self.is_foreign();
    rows.append(nb::make_tuple(file.name, file.header_bytes + file.data_bytes, is_attached));
  }
  return rows;
}

nb::list error_rows(CheckpointSource& self, const nb::callable& advance) {
  const std::vector<FileError> errors = [&] {
    const nb::gil_scoped_release released;
    return verify_files(self, [&](std::uint64_t bytes) {
      const nb::gil_scoped_acquire gil;
      advance(bytes);
    });
  }();
  nb::list rows;
  for (const FileError& error : errors) {
    nb::list problems;
    for (const std::string& problem : error.problems)
      problems.append(nb::steal(PyUnicode_DecodeFSDefault(problem.c_str())));
    rows.append(nb::make_tuple(error.file, error.is_damage, problems, error.tensors));
  }
  return rows;
}

template <typename Byte>
using FlatBytes = nb::ndarray<Byte, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void cast_bytes(const FlatBytes<std::uint8_t>& dst, std::string_view dst_dtype,
                const FlatBytes<const std::uint8_t>& src, std::string_view src_dtype) {
  const DType to = parse_dtype(dst_dtype);
  const DType from = parse_dtype(src_dtype);
  const std::size_t count = src.size() / size_of(from);
  if (!can_cast(from, to) || dst.size() != count * size_of(to)) {
    fail(Kind::invalid, "cannot cast ", src.size(), " bytes of ", src_dtype, " to ", dst.size(),
         " bytes of ", dst_dtype);
  }
  simd::kernels().cast(reinterpret_cast<std::byte*>(dst.data()), to,
                       reinterpret_cast<const std::byte*>(src.data()), from, count);
}

}  // namespace

void bind_checkpoint_source(nb::module_& module) {
  nb::class_<StepMetadata>(module, "StepMetadata")
      .def_ro("nan", &StepMetadata::nan)
      .def_ro("version", &StepMetadata::version)
      .def_ro("step", &StepMetadata::step)
      .def_ro("sequence", &StepMetadata::sequence)
      .def_ro("ranks", &StepMetadata::ranks)
      .def_ro("metrics", &StepMetadata::metrics);

  nb::class_<CheckpointSource>(module, "CheckpointSource")
      .def(nb::init<const Path&>(), WithoutGil())
      .def_prop_ro("summary", [](const CheckpointSource& self) { return self.manifest().summary; })
      .def_prop_ro("is_foreign", &CheckpointSource::is_foreign)
      .def("files", &file_rows)
      .def("entry_names", [](CheckpointSource& self) { return self.metadata().entry_names(); })
      .def("entry", &entry_row, nb::arg(), nb::arg().none())
      .def("hold_files", &CheckpointSource::hold_files, WithoutGil())
      .def("verify", &error_rows)
      .def("read_file", [](CheckpointSource& self, std::size_t file, const nb::callable& take) {
        self.read_file(file,
                       [&](std::string_view data) { take(nb::bytes(data.data(), data.size())); });
      });

  module.def("summary_of", &summary_of, WithoutGil());
  module.def("has_our_manifest", &has_our_manifest, WithoutGil());
  module.def("looks_like_checkpoint", &looks_like_checkpoint, WithoutGil());
  module.def("cast", &cast_bytes, nb::arg().noconvert(), nb::arg(), nb::arg().noconvert(),
             nb::arg(), WithoutGil());
  module.def("export_header", [](const std::vector<std::string>& keys, const Views& likes) {
    SafetensorsHeader header(SafetensorsHeader::Use::exported);
    for (std::size_t i = 0; i < keys.size(); ++i) header.add(keys[i], likes.tensors.at(i));
    const std::string bytes = std::move(header).finish();
    return nb::bytes(bytes.data(), bytes.size());
  });
}

}  // namespace headrace::python
