#include "comm/common/request.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/digest.h"
#include "base/errors.h"
#include "transfer/overlap.h"

namespace headrace {
namespace {

constexpr std::size_t most_items_shown = 8;

std::uint64_t share_digest(std::size_t from, std::size_t to, std::size_t bytes) {
  return Digest().add(from, to, bytes, 0).value();
}

bool is_defined_for(Reduction reduction, DType dtype) {
  using enum DType;
  if (dtype == f8_e8m0 || dtype == f4x2) return false;
  if (reduction >= Reduction::bit_and) return dtype <= i64;
  if (reduction == Reduction::average) return dtype != boolean;
  const bool compares = reduction == Reduction::min || reduction == Reduction::max;
  return !compares || dtype < c32 || dtype > c128;
}

template <typename Item, typename Show>
std::string listed(std::span<const Item> items, const Show& show) {
  std::string result;
  for (const Item& item : items.first(std::min(items.size(), most_items_shown))) {
    result += text(result.empty() ? "" : ", ", show(item));
  }
  if (items.size() > most_items_shown)
    result += text(" and ", items.size() - most_items_shown, " more");
  return result;
}

}  // namespace

std::string_view name_of(Operation operation) noexcept {
  constexpr std::array names{"all_reduce", "reduce",     "reduce_scatter", "broadcast",
                             "all_gather", "all_to_all", "gather",         "scatter",
                             "send",       "receive",    "barrier"};
  return names[static_cast<std::size_t>(operation)];
}

std::string_view name_of(Reduction reduction) noexcept {
  constexpr std::array names{"sum", "product", "min", "max", "avg", "band", "bor", "bxor"};
  return names[static_cast<std::size_t>(reduction)];
}

std::size_t bytes_of(std::span<const Tensor> tensors) noexcept {
  std::size_t total = 0;
  for (const Tensor& tensor : tensors) total += tensor.bytes();
  return total;
}

void check_same_device(std::string_view call, const Device& first, const Device& other) {
  if (first == other) return;
  fail(Kind::invalid, "the tensors of one ", call, " must be on one device, not on ", first.name(),
       " and ", other.name());
}

const Device& Request::host() noexcept {
  static const Device device;
  return device;
}

void Request::validate() const {
  const DType type = dtype();
  const Device& place = device();
  for (const auto side : {in, out.data() == in.data() ? out.first(0) : out}) {
    for (const Tensor& tensor : side) {
      tensor.validate();
      if (tensor.dtype != type) {
        fail(Kind::invalid, "the tensors of one ", name_of(operation), " must have one dtype, not ",
             name_of(type), " and ", name_of(tensor.dtype));
      }
      check_same_device(name_of(operation), place, tensor.device);
    }
  }
  if (is_reduction() && !is_defined_for(reduction, type)) {
    fail(Kind::invalid, name_of(type), " has no ", name_of(reduction),
         " reduction; convert the tensor to another dtype");
  }
  if (is_disjoint) return;
  if (out.size() > 1 || (!out.empty() && !out.front().is_row_major())) refuse_overlap(out, {});
}

CallSignature Request::signature(int rank) const noexcept {
  Digest digest;
  digest.add(dtype(), device().is_host(), tag);
  if (is_message()) return {digest.add(bytes_of(shaped())).value()};

  digest.add(operation, reduction, peer);
  std::uint64_t balance = 0;
  const auto me = static_cast<std::size_t>(rank);
  for (std::size_t other = 0; other < in_shares.size(); ++other) {
    balance +=
        share_digest(me, other, in_shares[other]) - share_digest(other, me, out_shares[other]);
  }
  if (!in_shares.empty()) return {digest.value(), balance};

  for (const Tensor& tensor : shaped()) {
    for (const std::int64_t extent : tensor.shape) {
      if (extent != 1) digest.add(extent);
    }
    digest.add(UINT64_MAX);
  }
  return {digest.value()};
}

std::string Request::describe(const Members& members) const {
  using enum Operation;
  std::string result(name_of(operation));
  if (is_reduction()) result += text("(", name_of(reduction), ")");
  if (operation == reduce || operation == gather || operation == send) {
    result += " to " + members.name(peer);
  } else if (operation == broadcast || operation == scatter || operation == receive) {
    result += " from " + (peer == any_rank ? "any rank" : members.name(peer));
  }
  if (tag != 0)
    result += is_message() ? text(" with tag ", tag) : text(" as gradient bucket ", tag);

  const std::size_t element = size_of(dtype());
  if (!in_shares.empty()) {
    const auto count = [=](std::size_t bytes) { return bytes / element; };
    result += text(" of ", name_of(dtype()), ", sending [", listed(in_shares, count),
                   "] elements and expecting [", listed(out_shares, count), "]");
  } else if (!shaped().empty()) {
    result += " of " + listed(shaped(), [](const Tensor& each) {
                return headrace::describe(each.dtype, each.shape);
              });
    if (shaped().size() > most_items_shown)
      result += text(", ", bytes_of(shaped()) / element, " elements in all");
  }
  return device().is_host() ? result : text(result, " on ", device().backend().name);
}

Op Request::declaration() const {
  if (is_declared) return {};
  return {.reads = ranges_of(in),
          .writes = ranges_of(out),
          .name = name_of(operation).data(),  // NOLINT(bugprone-suspicious-stringview-data-usage)
          .bytes = std::max(bytes_of(in), bytes_of(out))};
}

OwnedRequest::OwnedRequest(const Request& request, Keep keep)
    : out_(request.out.begin(), request.out.end()),
      in_shares_(request.in_shares.begin(), request.in_shares.end()),
      out_shares_(request.out_shares.begin(), request.out_shares.end()),
      request_(request) {
  const bool in_place = request.in.data() == request.out.data() && request.in.size() == out_.size();
  if (!in_place) in_.assign(request.in.begin(), request.in.end());
  request_.in = in_place ? out_ : in_;
  request_.out = out_;
  request_.in_shares = in_shares_;
  request_.out_shares = out_shares_;
  if (keep == Keep::memory) return;
  for (Tensor& tensor : in_) tensor.owner = nullptr;
  for (Tensor& tensor : out_) tensor.owner = nullptr;
}

}  // namespace headrace
