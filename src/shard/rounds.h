#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "shard/carrier.h"
#include "shard/circles.h"
#include "shard/plan.h"

namespace headrace::shard {

// Carries out the plans of a batch. Small tensors share a round, and a large one takes several.
// Where a round ends follows from what all ranks know, so they need not tell each other.
class Rounds {
 public:
  Rounds(Carrier& carrier, Circles& circles, Scratch& sums, std::size_t round_bytes,
         std::size_t tensors);

  void add(const Plan& plan, Tensor dst, Tensor src);
  // Ends the round.
  void flush();

 private:
  struct Addressed {
    std::size_t peer;  // in the group
    Tensor bytes;
  };

  void run_plain(const Plain& plain, const Tensor& dst, const Tensor& src, int root);
  void reduce(const Plan& plan, const Window& window, const Tensor& dst, const Tensor& src);
  void exchange(const Exchange& exchange, const Tensor& dst, const Tensor& src);
  void make_room(std::size_t bytes);
  void move_parcels();
  [[nodiscard]] std::int64_t rounds_for(std::size_t bytes) const noexcept;

  Carrier& carrier_;
  Circles& circles_;
  Scratch& sums_;
  std::size_t round_bytes_;
  bool is_batch_;
  int rank_;
  std::int64_t turn_ = 0;

  std::size_t load_ = 0;
  bool needs_call_ = false;
  std::vector<Addressed> sent_;
  std::vector<Addressed> received_;
  std::vector<Tensor> kept_from_;
  std::vector<Tensor> kept_to_;
};

}  // namespace headrace::shard
