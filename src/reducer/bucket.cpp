#include "reducer/bucket.h"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <utility>

#include "comm/group_state.h"
#include "headrace/memory.h"
#include "memory/pages.h"
#include "trace/timeline.h"
#include "transfer/copy_request.h"
#include "transfer/overlap.h"

namespace headrace {
namespace {

// Each gradient is aligned to this, because optimizers use their widest loads only on aligned
// memory.
constexpr std::size_t view_alignment = 64;
constexpr std::int64_t zero_bytes = 4096;

std::int64_t count_of(const Tensor& tensor) {
  return static_cast<std::int64_t>(tensor.bytes() / size_of(tensor.dtype));
}

bool is_dense(const Tensor& tensor) {
  const Range range = tensor.range();
  return std::ranges::all_of(tensor.strides, [](std::int64_t stride) { return stride >= 0; }) &&
         range.end - range.begin == tensor.bytes() && !overlaps_itself(tensor);
}

bool is_laid_out_like(const Tensor& tensor, const Tensor& other) {
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != other.strides[axis]) return false;
  }
  return true;
}

// Collects the copies into a bucket that run on one stream.
struct BucketCopy {
  std::optional<Stream> stream;
  std::vector<Tensor> dst{};
  std::vector<Tensor> src{};
};

}  // namespace

std::vector<std::vector<std::size_t>> cut_into_buckets(
    std::span<const Reducer::Parameter> parameters, std::span<const std::size_t> order,
    std::size_t first_bytes, std::size_t bytes) {
  struct Open {
    std::size_t bucket;
    std::size_t bytes = 0;
  };
  std::vector<std::vector<std::size_t>> buckets;
  std::map<std::tuple<DType, const hr_backend*, int>, Open> open;
  for (const std::size_t index : order) {
    const Tensor& like = parameters[index].like;
    const auto [kind, is_new] =
        open.try_emplace({like.dtype, &like.device.backend(), like.device.index()}, buckets.size());
    if (is_new) buckets.emplace_back();
    auto& [bucket, filled] = kind->second;
    buckets[bucket].push_back(index);
    filled += like.bytes();
    if (filled >= (bucket == 0 ? first_bytes : bytes)) open.erase(kind);
  }
  return buckets;
}

bool is_layout_independent(const Group& group, Device device) {
  return device.is_host() && group.state().host->traits.takes_pieces;
}

Bucket::Bucket(std::size_t number, std::vector<std::size_t> members,
               std::span<const Reducer::Parameter> parameters, const ReducerOptions& options)
    : members_(std::move(members)) {
  const DType dtype = parameters[members_.front()].like.dtype;
  const Device device = parameters[members_.front()].like.device;
  std::int64_t count = 0;
  for (const std::size_t index : members_) {
    places_.push_back({number, count});
    count += static_cast<std::int64_t>(round_up(parameters[index].like.bytes(), view_alignment) /
                                       size_of(dtype));
  }
  flat_ = options.allocate ? options.allocate(dtype, count, device) : empty(dtype, {count}, device);
  advise_huge_pages(flat_);
  for (std::size_t i = 0; i < members_.size(); ++i) {
    const Tensor& like = parameters[members_[i]].like;
    Tensor& view = places_[i].view;
    view = Tensor::over(elements(places_[i].offset, count).data, dtype, like.shape, device,
                        flat_.owner);
    if (is_dense(like)) view.strides = like.strides;
  }

  static constexpr std::array<std::byte, zero_bytes> zeros{};
  zeros_ = Tensor::over(const_cast<std::byte*>(zeros.data()), DType::u8, {zero_bytes});
  if (device.is_host()) return;
  Moved there = reload(zeros_, device);
  there.task.wait();
  zeros_ = std::move(there.tensor);
}

void Bucket::add_zeros(const Tensor& part, std::vector<Tensor>& dst,
                       std::vector<Tensor>& src) const {
  const auto bytes = static_cast<std::int64_t>(part.bytes());
  const std::int64_t rows = bytes / zero_bytes;
  dst.push_back(Tensor::over(part.data, DType::u8, {rows, zero_bytes}, part.device, part.owner));
  src.push_back({zeros_.data, DType::u8, {rows, zero_bytes}, {0, 1}, zeros_.device, zeros_.owner});
  dst.push_back(Tensor::over(part.data, DType::u8, {bytes}, part.device, part.owner)
                    .slice(0, rows * zero_bytes, bytes));
  src.push_back(zeros_.slice(0, 0, bytes % zero_bytes));
}

Task Bucket::average(const Group& group, std::span<std::optional<Gradient>> gradients,
                     std::span<const Stream> streams) {
  const timeline::Span span("start bucket", flat_.bytes());
  // A copy goes on the stream that produced its gradient, so that a framework whose allocator is
  // ordered by streams may reuse that memory at once.
  std::vector<BucketCopy> bucket_copies;
  const auto copy_on = [&](const std::optional<Stream>& stream) -> BucketCopy& {
    const auto found = std::ranges::find(bucket_copies, stream, &BucketCopy::stream);
    return found != bucket_copies.end() ? *found : bucket_copies.emplace_back(stream);
  };
  const auto found = std::ranges::find(streams, flat_.device, &Stream::device);
  std::optional<Stream> usual = found == streams.end() ? std::nullopt : std::optional(*found);

  const bool layout_independent = is_layout_independent(group, flat_.device);
  bool in_place = true;
  std::vector<Tensor> sources;
  for (std::size_t i = 0; i < members_.size(); ++i) {
    const Tensor& view = places_[i].view;
    const std::int64_t end = places_[i].offset + count_of(view);
    const std::optional<Gradient> gradient = std::exchange(gradients[members_[i]], {});
    if (gradient && !usual) usual = gradient->stream;
    BucketCopy& copy = copy_on(gradient ? gradient->stream : usual);

    sources.push_back(elements(places_[i].offset, end));
    if (!gradient) {
      add_zeros(sources.back(), copy.dst, copy.src);
    } else if (const Tensor& given = gradient->tensor;
               !is_laid_out_like(given, view) || (given.data != view.data && !layout_independent)) {
      copy.dst.push_back(view);
      copy.src.push_back(given);
    } else if (given.data != view.data) {
      sources.back() =
          Tensor::over(given.data, given.dtype, {count_of(view)}, given.device, given.owner);
      in_place = false;
    }
    sources.push_back(
        elements(end, i + 1 < members_.size() ? places_[i + 1].offset : flat_.shape[0]));
    if (fresh_) add_zeros(sources.back(), copy.dst, copy.src);
  }
  fresh_ = false;

  CallOptions options;
  std::vector<Task> copies;  // A failure reaches the reduction only while these are held.
  for (const auto& [stream, dst, src] : bucket_copies) {
    Order order{.stream = stream};
    // A blocking copy on that stream would stall the backward thread. It follows the stream
    // instead, and keeps the gradient alive itself.
    if (stream && flat_.device.copy_blocks()) order = {.follows = {*stream}};
    copies.push_back(CopyRequest::copy(dst, src).start(order));
    if (stream) options.order.follows.push_back(*stream);
  }
  const std::span<const Tensor> whole(&flat_, 1);
  return group.state().start({.operation = Operation::all_reduce,
                              .in = in_place ? whole : sources,
                              .out = whole,
                              .reduction = Reduction::average,
                              .tag = static_cast<int>(places_.front().bucket + 1)},
                             options);
}

}  // namespace headrace
