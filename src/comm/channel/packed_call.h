// This file turns strided tensors into the contiguous buffers that engines take.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "comm/common/request.h"
#include "headrace/engine.h"

namespace headrace {

// Converts a request's tensors into the Call that an engine takes. A side is packed into scratch
// memory if its contiguous runs are short, if it has more pieces than the engine takes, or if it
// overlaps the other side.
class PackedCall {
 public:
  PackedCall(const Request& request, int rank, bool takes_pieces);
  PackedCall(const PackedCall&) = delete;
  PackedCall& operator=(const PackedCall&) = delete;

  // Returns how much scratch memory the call needs. Unless that is zero, pass that much memory on
  // the request's device to `use`.
  [[nodiscard]] std::size_t scratch_bytes() const noexcept;
  void use(std::byte* scratch);

  Call call;
  // The caller makes the `packing` copies before the call, and the `unpacking` copies after it.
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
