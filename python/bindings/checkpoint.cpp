#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "checkpoint/restore/checkpoint_source.h"
#include "checkpoint/restore/restore_plan.h"

namespace headrace::python {
namespace {

// Each view takes the box of a stored tensor that has this id, whole shape and origin.
void read_boxes(Checkpoint& self, const std::vector<std::tuple<std::size_t, Dims, Dims>>& boxes,
                const Views& views) {
  std::vector<Checkpoint::Target> targets;
  targets.reserve(boxes.size());
  for (const auto& [id, whole, origin] : boxes)
    targets.push_back({id, views.tensors.at(targets.size()), "", Portion{whole, origin}});
  const nb::gil_scoped_release released;
  self.read(targets);
}

nb::object entry_tuple(const std::optional<Checkpoint::StoredEntry>& entry) {
  if (!entry) return nb::none();
  nb::dict tensors;
  for (const auto& [tensor, dtype, shape, id, per_rank] : entry->tensors)
    tensors[nb::cast(tensor)] = nb::make_tuple(id, name_of(dtype), shape, per_rank);
  return nb::make_tuple(entry->tree, tensors, entry->per_rank, entry->other_trees);
}

nb::tuple match_tuple(Checkpoint& self, const std::string& name, const std::string& key,
                      const std::string& choice, int rank, int ranks, const nb::callable& judge) {
  EntryRequest request{name, key};
  if (!choice.empty()) request.per_rank = choice == "skip" ? PerRank::skip : PerRank::first;
  request.dependence = [&](const Checkpoint::StoredEntry& stored) {
    const auto [differs, is_partitioned] =
        nb::cast<std::pair<bool, bool>>(judge(entry_tuple(stored)));
    return RankDependence{differs, is_partitioned};
  };
  const auto [stored, mismatch] = match_entry(self, request, rank, ranks);
  return nb::make_tuple(entry_tuple(stored), mismatch);
}

}  // namespace

// A Checkpoint that is a planner's argument is valid only during that call.
void bind_checkpoint(nb::module_& module) {
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(nb::init<const std::filesystem::path&>(), nb::call_guard<nb::gil_scoped_release>())
      .def("read", &read_boxes)
      .def_prop_ro("source", &Checkpoint::source)
      .def_prop_ro("step", &Checkpoint::step)
      .def_prop_ro("ranks", &Checkpoint::ranks)
      .def("match_entry", &match_tuple)
      .def("first_rank_with", &Checkpoint::first_rank_with)
      .def("entry_names", &Checkpoint::entry_names)
      .def("entry", [](Checkpoint& self, const std::string& name, int rank, bool compared) {
        return entry_tuple(self.entry(name, rank, compared));
      });
}

}  // namespace headrace::python
