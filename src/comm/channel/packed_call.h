#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "comm/common/request.h"
#include "headrace/engine.h"

namespace headrace {

// A request's memory as an engine takes it. A side that it cannot take where it lies goes through
// scratch memory: one in short runs, in too many pieces, or in the way of the other.
class PackedCall {
 public:
  PackedCall(const Request& request, int rank, bool takes_pieces);
  PackedCall(const PackedCall&) = delete;
  PackedCall& operator=(const PackedCall&) = delete;

  // Unless this is zero, `use` must be given that much, on the request's device.
  [[nodiscard]] std::size_t scratch_bytes() const noexcept;
  void use(std::byte* scratch);

  Call call;
  // The copies to make before the call, and after it.
  std::vector<hr_box> packing;
  std::vector<hr_box> unpacking;

 private:
  struct Placement {
    Piece only;
    std::vector<Piece> several;
    bool staged = false;

    void find(std::span<const Tensor> tensors, bool takes_pieces, Side& side);
    void move_to(std::byte* scratch, Side& side);
  };

  [[nodiscard]] bool sides_collide(int rank) const;
  [[nodiscard]] std::size_t staged_input_bytes() const noexcept;

  const Request& request_;
  bool in_place_;
  Placement in_;
  Placement out_;
};

}  // namespace headrace
