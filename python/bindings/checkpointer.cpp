#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <utility>

#include "bindings.h"
#include "checkpoint/restore/restore_operation.h"
#include "checkpoint/save/late_files.h"
#include "checkpoint/save/stall.h"
#include "rendezvous.h"
#include "tensors/torch_storage.h"
#include "trace/timeline.h"

namespace headrace::python {
namespace {

using namespace nb::literals;
// An entry's name, its tree, and the names of its tensors.
using EntryNames = std::tuple<std::string, nb::str, nb::list>;
// The address, size and offload stream of a snapshot's buffer.
using BufferFields = std::optional<std::tuple<std::uintptr_t, std::size_t, Stream>>;
// A device's current stream, and either its BufferFields or a function of a size that returns them.
using DeviceFields = std::pair<Stream, nb::object>;

using Paths = std::vector<std::filesystem::path>;
using FileContents = std::map<std::string, nb::bytes>;

// Python's end of `LateFiles`.
struct LateFilesPromise {
  std::promise<LateFiles::ByName> promise;
  std::shared_ptr<const LateFiles> files = std::make_shared<LateFiles>(promise.get_future());

  // Each item is a file's bytes or its path, and whether it is listed.
  void supply(const std::map<std::string, std::pair<nb::object, bool>>& given) {
    LateFiles::ByName supplied;
    for (const auto& [name, item] : given) {
      LateFile& file = supplied[name] = {.content = {}, .is_listed = item.second};
      if (nb::bytes bytes; nb::try_cast(item.first, bytes)) {
        file.content = std::string(bytes.c_str(), bytes.size());
      } else {
        file.content = nb::cast<Path>(item.first);
      }
    }
    promise.set_value(std::move(supplied));
  }

  void abandon(const std::string& reason) {
    promise.set_exception(std::make_exception_ptr(Error(Kind::invalid, reason)));
  }
};

// The members of headrace._checkpoint._save_arguments.SaveFiles.
using SaveFiles = std::tuple<FileContents, std::optional<LateFilesPromise*>,
                             std::optional<std::int64_t>, Paths, Paths>;

// C++ shares the figures themselves, so a worker thread never releases a Python object.
struct PySaveStats {
  std::shared_ptr<SaveStats> shared = std::make_shared<SaveStats>();
};

std::map<std::string, std::string> copy_of(const FileContents& files) {
  std::map<std::string, std::string> copied;
  for (const auto& [name, content] : files) copied[name].assign(content.c_str(), content.size());
  return copied;
}

void warn(const std::string& message) {
  const nb::gil_scoped_acquire gil;
  nb::module_::import_("headrace._base._errors")
      .attr("warn_caller")(nb::steal(PyUnicode_DecodeFSDefault(message.c_str())));
}

// Calls `add` with each box of a rank's local tensor, and its portion. `parts` has the members of
// headrace._state._sharding.Parts; if it is None, the tensor is whole.
template <typename Add>
void for_each_box(Tensor local, nb::handle parts, const Add& add) {
  if (parts.is_none()) return add(std::move(local), std::optional<Portion>());
  const auto [whole, boxes, replicas] =
      nb::cast<std::tuple<Dims, std::vector<std::tuple<Dims, Dims, Dims>>, int>>(parts);
  if (boxes.empty()) add(Tensor::over(nullptr, local.dtype, {0}), Portion{whole, {}, true});
  for (const auto& [origin, local_origin, shape] : boxes) {
    Tensor box = local;
    for (std::size_t axis = 0; shape != local.shape && axis < shape.size(); ++axis) {
      box = box.slice(axis, local_origin[axis], local_origin[axis] + shape[axis]);
    }
    add(std::move(box), Portion{whole, origin, replicas == 1});
  }
}

template <typename WaitFor>
void stall(const char* name, const WaitFor& wait_for) {
  std::optional<timeline::Span> span;
  if (timeline::is_on() && !wait_for(std::chrono::nanoseconds(0))) span.emplace(name);
  wait_interruptibly(wait_for);
}

void await_ready(const Checkpointer& self) {
  stall(storage_stall, [&](auto timeout) { return self.ready_here(timeout); });
}

// The destructor waits for the save in flight, whose requests to an object store need the GIL.
void destroy_without_gil(nb::handle checkpointer_type) {
  auto* const type = reinterpret_cast<PyTypeObject*>(checkpointer_type.ptr());
  static const destructor free_instance = type->tp_dealloc;
  type->tp_dealloc = [](PyObject* self) {
    if (nb::inst_ready(self)) {
      if (PyObject_IS_GC(self) != 0) PyObject_GC_UnTrack(self);
      nb::inst_set_state(self, false, false);
      auto* const checkpointer = nb::inst_ptr<Checkpointer>(self);
      const nb::error_scope pending_exception;
      const nb::gil_scoped_release released;
      std::destroy_at(checkpointer);
    }
    free_instance(self);
  };
}

void await_all(Checkpointer& self) {
  stall(storage_stall, [&](auto timeout) { return self.wait_for(timeout); });
}

// Takes the tensors out of `views`. The other vectors have an item for each of them.
State state_of(const std::vector<EntryNames>& entries, Views& views,
               const std::vector<bool>& fenced, const std::vector<bool>& parameters,
               const nb::list& parts) {
  // The tensors keep the guards alive.
  const StorageGuards* guards = views.guards.get();
  std::vector<Tensor> tensors = views.take(PyObjectRef::of(views.owners));
  State state;
  std::size_t next = 0;
  for (const auto& [entry_name, tree, names] : entries) {
    Entry& entry =
        state.emplace_back(Entry{.name = entry_name, .tree = nb::cast<std::string>(tree)});
    entry.tensors.reserve(names.size());
    for (const nb::handle name : names) {
      const bool may_be_guarded = guards != nullptr && fenced.at(next);
      WriteGuard* guard = may_be_guarded ? guards->find(tensors.at(next).data) : nullptr;
      for_each_box(
          std::move(tensors.at(next)), parts[next],
          [&](Tensor box, std::optional<Portion> portion) {
            entry.tensors.push_back({nb::cast<std::string>(name), std::move(box), fenced.at(next),
                                     std::move(portion), guard, parameters.at(next)});
          });
      ++next;
    }
  }
  return state;
}

template <typename Call>
auto call_python(const Call& call) {
  const nb::gil_scoped_acquire gil;
  try {
    return call();
  } catch (nb::python_error& error) {
    rethrow_as_native(error);
  }
}

// The result points into `offloads`.
DeviceUse use_of(const Stream& stream, nb::handle fields, std::deque<Stream>& offloads) {
  const auto buffer = nb::cast<BufferFields>(fields);
  if (!buffer) return {stream};
  const auto& [address, bytes, offload] = *buffer;
  return {stream, bytes, reinterpret_cast<void*>(address), &offloads.emplace_back(offload)};
}

PyTask save(Checkpointer& self, std::int64_t step, const std::vector<EntryNames>& entries,
            Views& views, const std::vector<bool>& fenced, const std::vector<bool>& parameters,
            const nb::list& parts, Metrics metrics, const SaveFiles& files,
            const std::vector<DeviceFields>& devices, const PySaveStats& stats) {
  State state = state_of(entries, views, fenced, parameters, parts);
  const auto& [attached, late, protected_step, aliases, removed] = files;
  SaveOptions options{.metrics = std::move(metrics),
                      .files = copy_of(attached),
                      .commit = {.protected_step = protected_step,
                                 .aliases = {aliases, removed},
                                 .late_files = late ? (*late)->files : nullptr},
                      .stats = stats.shared};
  std::deque<Stream> offloads;
  for (const DeviceFields& device : devices) {
    if (!nb::isinstance<nb::callable>(device.second)) {
      options.devices.push_back(use_of(device.first, device.second, offloads));
      continue;
    }
    options.devices.emplace_back(DeviceUse{device.first}).with_buffer = [&](std::size_t bytes) {
      return call_python([&] { return use_of(device.first, device.second(bytes), offloads); });
    };
  }

  const nb::gil_scoped_release released;
  return {.task = self.save(step, std::move(state), std::move(options)), .read = views.storages};
}

// `plan` is headrace._state._restore_plan.Plan. It stays in the caller's frame, so the result holds
// no reference.
RestorePlan convert(const nb::object& plan) {
  RestorePlan converted{.mismatches = nb::cast<std::vector<std::string>>(plan.attr("mismatches")),
                        .streams = nb::cast<std::vector<Stream>>(plan.attr("streams")),
                        .in_place = nb::cast<bool>(plan.attr("in_place")),
                        .finish = [&plan] { call_python([&] { plan.attr("finish")(); }); }};
  const auto ids = nb::cast<std::vector<std::size_t>>(plan.attr("ids"));
  const auto paths = nb::cast<std::vector<std::string>>(plan.attr("paths"));
  const auto& tensors = nb::cast<const Views&>(plan.attr("views")).tensors;
  const auto parts = nb::cast<nb::list>(plan.attr("parts"));
  for (std::size_t i = 0; i < ids.size(); ++i) {
    for_each_box(tensors.at(i), parts[i], [&](Tensor box, std::optional<Portion> portion) {
      converted.targets.push_back({ids[i], std::move(box), paths.at(i), std::move(portion)});
    });
  }
  const bool cast = nb::cast<bool>(plan.attr("cast"));
  for (Checkpoint::Target& target : converted.targets) target.cast = cast;
  return converted;
}

std::optional<std::int64_t> restore(Checkpointer& self, const nb::callable& make_plan,
                                    std::optional<std::int64_t> step, bool strict, bool alone,
                                    bool into_other_objects, const nb::bytes& folder) {
  await_ready(self);
  nb::object plan;
  const auto planner = [&](Checkpoint& checkpoint) {
    return call_python([&] {
      // This frees the plan's new tensors before those of the next plan are allocated.
      plan.reset();
      plan = make_plan(nb::cast(&checkpoint, nb::rv_policy::reference));
      return convert(plan);
    });
  };
  const RestoreOptions options{.step = step,
                               .strict = strict,
                               .alone = alone,
                               .into_other_objects = into_other_objects,
                               .folder = folder.c_str()};
  const nb::gil_scoped_release released;
  return self.restore(planner, options);
}

}  // namespace

void bind_checkpointer(nb::module_& module) {
  nb::class_<LateFilesPromise>(module, "LateFiles")
      .def(nb::init<>())
      .def("supply", &LateFilesPromise::supply)
      .def("abandon", &LateFilesPromise::abandon);
  nb::class_<Keep>(module, "Keep")
      .def(
          "__init__",
          [](Keep* self, std::int64_t last, std::optional<std::int64_t> every,
             std::optional<std::string> best, bool highest) {
            new (self)
                Keep{last, every, std::move(best), highest ? Keep::Mode::max : Keep::Mode::min};
          },
          "last"_a, "every"_a.none(), "best"_a.none(), "highest"_a);

  nb::class_<PySaveStats>(module, "SaveStats")
      .def(nb::init<>())
      .def("figures", [](const PySaveStats& self) {
        const SaveStats& stats = *self.shared;
        return std::tuple(stats.bytes.load(), stats.blocked_seconds.load(), stats.seconds.load(),
                          stats.reused_bytes.load());
      });

  nb::class_<Checkpointer>(module, "Checkpointer", nb::is_weak_referenceable())
      .def(
          "__init__",
          [](Checkpointer* self, const std::filesystem::path& directory, std::optional<Keep> keep,
             std::optional<std::size_t> budget, std::optional<bool> distributed, bool overwrite,
             bool fenced, double timeout, std::vector<int> signals, DirectoryFormat format,
             const std::filesystem::path& local, bool incremental) {
            const auto mode = fenced ? SnapshotMode::fenced : SnapshotMode::automatic;
            new (self) Checkpointer(
                directory, {std::move(keep), budget, distributed, overwrite, mode, warn,
                            duration_of(timeout), std::move(signals), format, local, incremental});
          },
          "directory"_a, "keep"_a.none(), "budget"_a.none(), "distributed"_a.none(), "overwrite"_a,
          "fenced"_a, "timeout"_a, "signals"_a, "format"_a, "local"_a, "incremental"_a)
      .def(
          "join", [](Checkpointer& self, const Group& group) { self.join(peers_in(group)); },
          WithoutGil())
      .def(
          "reserve_staging",
          [](Checkpointer& self, std::size_t bytes, Device device) {
            return PyTask{self.reserve_staging(bytes, device)};
          },
          WithoutGil())
      .def("save", &save)
      .def("decline", &Checkpointer::decline, WithoutGil())
      .def("fence",
           [](Checkpointer& self, const std::vector<Stream>& streams) {
             stall(fence_stall, [&](auto timeout) { return self.fence_ready(timeout); });
             const nb::gil_scoped_release released;
             self.fence(streams);
           })
      .def("restore", &restore, "make_plan"_a, "step"_a.none(), "strict"_a, "alone"_a,
           "into_other_objects"_a, "folder"_a)
      .def("continue_from", &Checkpointer::continue_from, WithoutGil())
      .def(
          "update_aliases",
          [](Checkpointer& self, Paths names, Paths removed, const std::filesystem::path& target) {
            self.update_aliases({std::move(names), std::move(removed)}, target);
          },
          WithoutGil())
      .def("ready",
           [](const Checkpointer& self) {
             const bool ready = [&] {
               const nb::gil_scoped_release released;
               return self.ready();
             }();
             PyObjectRef::drop_released();
             return ready;
           })
      .def(
          "settle",
          [](const Checkpointer& self) {
            while (!self.ready_here(std::chrono::hours(1)) ||
                   !self.await_copy(std::chrono::hours(1))) {
            }
          },
          WithoutGil())
      .def("await_ready", &await_ready)
      .def("await_backlog",
           [](Checkpointer& self) {
             stall(copy_stall, [&](auto timeout) { return self.await_backlog(timeout); });
           })
      .def("await_copy",
           [](const Checkpointer& self) {
             stall(copy_stall, [&](auto timeout) { return self.await_copy(timeout); });
           })
      .def("commit_path", [](const Checkpointer& self,
                             std::int64_t step) { return to_python(self.commit_path(step)); })
      .def("stopping", &Checkpointer::stopping, WithoutGil())
      .def("steps", &Checkpointer::steps, WithoutGil())
      .def("metrics", &Checkpointer::metrics, WithoutGil())
      .def("pin", &Checkpointer::pin, WithoutGil())
      .def("unpin", &Checkpointer::unpin, WithoutGil())
      .def("path",
           [](const Checkpointer& self, std::int64_t step) { return to_python(self.path(step)); })
      .def("remove", &Checkpointer::remove, WithoutGil())
      .def("wait", &await_all)
      .def("close", &Checkpointer::close, WithoutGil());

  destroy_without_gil(nb::type<Checkpointer>());

  module.def("restore_opened", [](Checkpoint& checkpoint, const nb::object& plan, bool strict,
                                  const std::filesystem::path& path) {
    RestorePlan converted = convert(plan);
    const nb::gil_scoped_release released;
    restore_opened(checkpoint, std::move(converted), strict, path, warn);
  });
  module.def("finish_saves", &finish_saves, WithoutGil());
}

}  // namespace headrace::python
