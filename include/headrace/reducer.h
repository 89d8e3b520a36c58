// This file declares Reducer, which averages gradients for data-parallel training.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/group.h"
#include "headrace/stream.h"
#include "headrace/tensor.h"

namespace headrace {

struct ReducerOptions {
  std::size_t bucket_bytes = 25 << 20;
  // The first bucket is small, so that the reduction starts early.
  std::size_t first_bucket_bytes = 1 << 20;
  // Allocates a bucket, which is a vector of `count` elements. The default is `empty`.
  std::function<Tensor(DType dtype, std::int64_t count, Device device)> allocate{};
};

// Averages gradients over a group in flat buckets, while the backward pass is running. At each
// step, ranks may have gradients for different parameters. Use it from one thread at a time.
//
// A parameter gets its place in a bucket at the end of the first step in which any rank has a
// gradient for it, so in that step its averaging does not overlap with the backward pass. The
// averages do not depend on earlier steps.
class Reducer {
 public:
  struct Parameter {
    std::string name;
    // This gives the gradient's dtype, shape, strides and device. Its memory is not used.
    Tensor like;
    // If this is true, the caller expects sparse gradients, and averages those itself.
    bool sparse = false;
  };

  // Locates a parameter's average within the buckets.
  struct Place {
    std::size_t bucket = 0;   // Buckets are numbered in the order of their allocation.
    std::int64_t offset = 0;  // The offset is in elements.
    Tensor view{};            // It has the parameter's strides, if those leave no gaps.
  };

  // Notes are flags that the caller sends to every rank, such as "this rank has a sparse gradient".
  using Notes = std::uint8_t;

  struct Outcome {
    bool averaged = false;  // Some rank had a gradient. Ranks without one counted as zero.
    Notes notes = 0;        // This is the bitwise OR of all ranks' notes.
  };

  // Every rank must list the same parameters, in the order in which the model declares them.
  Reducer(Group group, std::vector<Parameter> parameters, ReducerOptions options = {});
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  ~Reducer();

  // Submits a parameter's gradient, at most once in a step, and starts every bucket that is then
  // due. It returns the parameters of the buckets that it started. The gradient may be the view in
  // the parameter's Place, and must not be changed until `finish`. On a device, `stream` is the
  // stream that produces it.
  std::vector<std::size_t> ready(std::size_t index, Tensor gradient,
                                 const std::optional<Stream>& stream = {});
  // Adds flags to a parameter's notes for this step. `finish` returns them on every rank.
  void note(std::size_t index, Notes notes);

  // Ends the step. It blocks until the averages on the host are complete. `streams` are the
  // caller's stream on each device, and are made to wait for the averages there. If `values` has a
  // tensor for each parameter, the ranks compare a moving sample of them, and throw if they differ.
  std::vector<Outcome> finish(std::span<const Stream> streams = {},
                              std::span<const Tensor> values = {});

  // Returns where a parameter's average is. It throws if the parameter has not been averaged yet.
  [[nodiscard]] const Place& place(std::size_t index) const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace headrace
