// Remembers where each tensor of a program was when it was first declared.
#include <nanobind/stl/optional.h>

#include <cstddef>
#include <optional>
#include <unordered_set>
#include <utility>
#include <vector>

#include "../tensors/tensor_reader.h"
#include "python_work.h"

namespace headrace::python {
namespace {

// A graph covers only the operations that came before it, so a query names how many tensors count.
class DeclaredTensors {
 public:
  // Returns those of `tensors` that are new.
  nb::list add(const nb::list& tensors) {
    nb::list added;
    for (const nb::handle object : tensors) {
      if (seen_.contains(object.ptr())) continue;
      Declared declared{nb::borrow(object), &TensorReader::of(object)};
      declared.known_pinned = declared.reader->read(object, false, declared.view).known_pinned;
      all_.push_back(std::move(declared));
      seen_.insert(object.ptr());
      added.append(object);
    }
    return added;
  }

  // Returns the index of the first tensor whose address, dtype, shape or strides have changed.
  [[nodiscard]] std::optional<std::size_t> first_moved(std::size_t count) const {
    Tensor now;
    // Reading a tensor may run Python code, which may add to the list.
    for (std::size_t index = 0; index < std::min(count, all_.size()); ++index) {
      if (!read_again(index, now)) return index;
      const Tensor& then = all_[index].view;
      if (now.data != then.data || now.dtype != then.dtype || now.shape != then.shape ||
          now.strides != then.strides) {
        return index;
      }
    }
    return std::nullopt;
  }

  // The views do not keep their memory alive.
  [[nodiscard]] Views on_host(std::size_t count) const {
    Views views;
    for (std::size_t index = 0; index < std::min(count, all_.size()); ++index) {
      views.known_pinned = views.known_pinned || all_[index].known_pinned;
      if (all_[index].view.device.is_host()) views.tensors.push_back(all_[index].view);
    }
    return views;
  }

  // Shows the tensors to Python's collector, since a tensor's hook may refer to the program.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    for (const Declared& each : nb::inst_ptr<DeclaredTensors>(self)->all_) {
      Py_VISIT(each.object.ptr());
    }
    return 0;
  }

 private:
  struct Declared {
    nb::object object;
    TensorReader* reader;
    Tensor view{};
    bool known_pinned = false;
  };

  // Returns false if the tensor can no longer be accessed, as when its storage has been freed.
  bool read_again(std::size_t index, Tensor& out) const {
    try {
      all_[index].reader->read(all_[index].object, false, out);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      return false;
    } catch (const Error&) {
      return false;
    }
    return true;
  }

  std::vector<Declared> all_;
  std::unordered_set<PyObject*> seen_;
};

}  // namespace

void bind_declared_tensors(nb::module_& module) {
  static const PyType_Slot slots[] = {
      {Py_tp_traverse, reinterpret_cast<void*>(&DeclaredTensors::traverse)}, {0, nullptr}};
  nb::class_<DeclaredTensors>(module, "DeclaredTensors", nb::type_slots(slots))
      .def(nb::init<>())
      .def("add", &DeclaredTensors::add)
      .def("first_moved", &DeclaredTensors::first_moved)
      .def("on_host", &DeclaredTensors::on_host);
}

}  // namespace headrace::python
