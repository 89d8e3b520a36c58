#include "shard/consistency_check.h"

#include <algorithm>
#include <array>

#include "base/digest.h"
#include "base/errors.h"
#include "comm/group_state.h"

namespace headrace::shard {
namespace {

struct SignatureDigest {
  std::uint64_t call;
  std::uint64_t items;
  std::uint64_t has_error;

  bool operator==(const SignatureDigest&) const = default;
};

using Message = std::array<char, 1024>;

std::uint64_t digest_of(const ReshardSignature::Item& item) {
  return Digest().add(item.spec.digest()).add_all(item.name).value();
}

template <typename Value>
Tensor bytes_at(Value* values, std::size_t count) {
  return Tensor::over(values, DType::u8, {static_cast<std::int64_t>(count * sizeof(Value))});
}

template <typename Value>
std::vector<Value> gathered(const Group& group, Value own, const CallOptions& options) {
  // The buffer is shared, since an engine that has failed may still be using it.
  const auto size = static_cast<std::size_t>(group.size());
  const auto values = std::make_shared<std::vector<Value>>(size + 1, own);
  Tensor all = bytes_at(values->data(), size);
  Tensor mine = bytes_at(&values->back(), 1);
  all.owner = mine.owner = values;
  group.all_gather(all, mine, options);
  return {values->begin(), values->end() - 1};
}

std::vector<std::string> gathered_messages(const Group& group, const std::string& own,
                                           const CallOptions& options) {
  Message words{};
  own.copy(words.data(), words.size() - 1);
  std::vector<std::string> all;
  for (const Message& each : gathered(group, words, options)) all.emplace_back(each.data());
  return all;
}

// Returns the index of the first item on which some rank differs from rank 0. All ranks must have
// the same number of items.
std::size_t first_difference(const Group& group, const ReshardSignature& signature,
                             const CallOptions& options) {
  std::vector<std::uint64_t> own(signature.items.size());
  std::ranges::transform(signature.items, own.begin(), digest_of);
  const auto digests = std::make_shared<std::vector<std::uint64_t>>(own);
  Tensor first_ranks = bytes_at(digests->data(), digests->size());
  first_ranks.owner = digests;
  group.broadcast(first_ranks, 0, options);
  const auto index =
      static_cast<std::size_t>(std::ranges::mismatch(own, *digests).in1 - own.begin());
  return std::min(std::ranges::min(gathered(group, index, options)), own.size() - 1);
}

}  // namespace

std::uint64_t ReshardSignature::digest() const {
  Digest digest;
  for (const Item& item : items) digest.add(digest_of(item));
  return digest.value();
}

void check_consistency(const Group& group, const ReshardSignature& signature, Timeout timeout) {
  const CallOptions options{.blocking = true, .timeout = timeout};
  const SignatureDigest own{
      Digest().add(signature.number, signature.device.is_host(), signature.items.size()).value(),
      signature.digest(), signature.error.empty() ? 0U : 1U};
  const std::vector<SignatureDigest> all = gathered(group, own, options);
  const auto all_share = [&](std::uint64_t SignatureDigest::* field) {
    return std::ranges::all_of(
        all, [&](const SignatureDigest& each) { return each.*field == own.*field; });
  };
  const Members& members = group.state().status().members;

  if (!all_share(&SignatureDigest::call)) {
    const std::string call = text("copy_to of ", signature.items.size(), " tensors through ",
                                  signature.device.backend().name, " as copy ", signature.number);
    throw CallMismatch::among(members, gathered_messages(group, call, options));
  }
  if (!all_share(&SignatureDigest::items)) {
    const auto& [spec, name] = signature.items[first_difference(group, signature, options)];
    const std::string call = text("copy_to of ", name, ", ", spec.describe());
    throw CallMismatch::among(members, gathered_messages(group, call, options));
  }

  std::vector<int> failed;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (all[static_cast<std::size_t>(rank)].has_error != 0) failed.push_back(rank);
  }
  if (failed.empty()) return;
  const auto errors = gathered_messages(group, signature.error, options);
  std::string message =
      text(members.name(failed.front()), " ", errors[static_cast<std::size_t>(failed.front())]);
  if (failed.size() > 1) {
    message +=
        text("; pieces do not fit on ", members.name(std::span(failed).subspan(1)), " either");
  }
  throw CallMismatch(message, members.in_job(failed));
}

}  // namespace headrace::shard
