// This file groups gradients into buckets, and averages one bucket at a time.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "headrace/group.h"
#include "headrace/reducer.h"

namespace headrace {

// Divides the parameters in `order` into buckets of one dtype and device. A bucket is closed as
// soon as it reaches `bytes`, or `first_bytes` for the first bucket.
std::vector<std::vector<std::size_t>> cut_into_buckets(
    std::span<const Reducer::Parameter> parameters, std::span<const std::size_t> order,
    std::size_t first_bytes, std::size_t bytes);

// Returns whether the group can average this device's tensors without packing them, with results
// that do not depend on their position in a bucket.
bool is_layout_independent(const Group& group, Device device);

struct Gradient {
  Tensor tensor;
  std::optional<Stream> stream;
};

// Holds the averaged gradients of several parameters in one flat tensor.
class Bucket {
 public:
  Bucket(std::size_t number, std::vector<std::size_t> members,
         std::span<const Reducer::Parameter> parameters, const ReducerOptions& options);

  [[nodiscard]] const std::vector<std::size_t>& members() const noexcept { return members_; }
  // Returns the place of each member, in the order of `members`.
  [[nodiscard]] const std::vector<Reducer::Place>& places() const noexcept { return places_; }

  // Starts the all-reduce of this bucket. It moves its members' gradients out of `gradients`, and
  // counts a missing one as zero. `streams` are the caller's streams.
  Task average(const Group& group, std::span<std::optional<Gradient>> gradients,
               std::span<const Stream> streams);

 private:
  // Returns a range of `flat_`, which holds either a member or the padding after one.
  [[nodiscard]] Tensor elements(std::int64_t begin, std::int64_t end) const {
    return flat_.slice(0, begin, end);
  }
  void add_zeros(const Tensor& part, std::vector<Tensor>& dst, std::vector<Tensor>& src) const;

  std::vector<std::size_t> members_;
  std::vector<Reducer::Place> places_;
  Tensor flat_;
  Tensor zeros_;
  bool fresh_ = true;  // The padding has not been zeroed yet.
};

}  // namespace headrace
