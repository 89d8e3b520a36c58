// Describes the tensors of a call: those of PyTorch, Paddle and NumPy, in any mixture.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "../bindings.h"
#include "tensor_reader.h"

namespace headrace::python {

// Says what a call does with its tensors. Autograd is told of a `write`, but not of an
// `untracked_write`, as it is not told by PyTorch's own collectives.
enum class Use : std::uint8_t { read, write, untracked_write };

// Appends to `views` one tensor, or each of a list or tuple, and keeps their memory alive. It
// throws if one cannot be accessed in place.
void describe(Views& views, nb::handle tensors, Use use);

// Holds views of a call's tensors that do not keep their memory alive until `hold` is called. That
// suffices for work that ends before the call returns. Once warm, it allocates nothing. Every
// method needs the GIL, and so does the destructor.
class Operands {
 public:
  Operands();
  Operands(nb::handle tensors, Use use) : Operands() { add(tensors, use); }
  Operands(const Operands&) = delete;
  Operands& operator=(const Operands&) = delete;
  ~Operands();

  // Appends one tensor, or each of a list or tuple.
  void add(nb::handle tensors, Use use);
  // Appends one tensor, and throws if it is a list or anything else.
  void add_one(nb::handle tensor, Use use);

  [[nodiscard]] std::span<Tensor> tensors() const noexcept {
    return {buffers_->tensors.data(), buffers_->items.size()};
  }
  [[nodiscard]] nb::handle object(std::size_t index) const { return buffers_->items[index].object; }
  [[nodiscard]] TensorReader& reader(std::size_t index) const {
    return *buffers_->items[index].reader;
  }
  // Returns true if the framework says that a tensor is pinned, for a back end that cannot tell.
  [[nodiscard]] bool known_pinned() const noexcept { return known_pinned_; }

  // Makes `views` keep the tensors' memory alive. It adds no tensor to them.
  void hold(Views& views) const;

 private:
  struct Item {
    nb::object object;
    nb::object unwrapped;
    TensorReader* reader;
  };
  // These are reused by later calls. `tensors` may be longer than `items`.
  struct Buffers {
    std::vector<Item> items;
    std::vector<Tensor> tensors;
  };

  static std::vector<std::unique_ptr<Buffers>>& idle_buffers();
  void read(nb::handle tensor, bool writable);
  void note_writes(std::size_t first) const;

  std::unique_ptr<Buffers> buffers_;
  bool known_pinned_ = false;
};

inline bool is_list_or_tuple(nb::handle object) {
  return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
}

// Returns the first device of these tensors that is not the host.
std::optional<Device> accelerator_of(std::span<const Tensor> tensors);

void bind_operands(nb::module_& module);

}  // namespace headrace::python
