#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "headrace/group.h"
#include "headrace/reducer.h"

namespace headrace {

// Cuts `order` into runs of one dtype and device that just reach the size of a bucket.
std::vector<std::vector<std::size_t>> cut_into_buckets(
    std::span<const Reducer::Parameter> parameters, std::span<const std::size_t> order,
    std::size_t first_bytes, std::size_t bytes);

// Whether the group averages this device's tensors from where they lie, with the same bits wherever
// in a bucket they go.
bool is_layout_independent(const Group& group, Device device);

struct Gradient {
  Tensor tensor;
  std::optional<Stream> stream;
};

// The averages of some parameters, end to end.
class Bucket {
 public:
  Bucket(std::size_t number, std::vector<std::size_t> members,
         std::span<const Reducer::Parameter> parameters, const ReducerOptions& options);

  [[nodiscard]] const std::vector<std::size_t>& members() const noexcept { return members_; }
  // In the order of the members.
  [[nodiscard]] const std::vector<Reducer::Place>& places() const noexcept { return places_; }

  // Takes its members' gradients out of `gradients`; one that is not there counts as zero.
  // `streams` are the caller's.
  Task average(const Group& group, std::span<std::optional<Gradient>> gradients,
               std::span<const Stream> streams);

 private:
  // Elements of `flat_`: those of a member, or the gap after it.
  [[nodiscard]] Tensor elements(std::int64_t begin, std::int64_t end) const {
    return flat_.slice(0, begin, end);
  }
  void add_zeros(const Tensor& part, std::vector<Tensor>& dst, std::vector<Tensor>& src) const;

  std::vector<std::size_t> members_;
  std::vector<Reducer::Place> places_;
  Tensor flat_;
  Tensor zeros_;
  bool fresh_ = true;  // the gaps hold whatever the memory did
};

}  // namespace headrace
