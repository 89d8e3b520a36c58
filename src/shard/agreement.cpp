#include "shard/agreement.h"

#include <algorithm>
#include <array>

#include "comm/digest.h"
#include "comm/group_state.h"
#include "core/fail.h"

namespace headrace::shard {
namespace {

struct Summary {
  std::uint64_t call;
  std::uint64_t items;
  std::uint64_t complains;

  bool operator==(const Summary&) const = default;
};

using Words = std::array<char, 1024>;

std::uint64_t digest_of(const Intent::Item& item) {
  return Digest().add(item.problem.digest()).add_all(item.name).value();
}

template <typename Value>
Tensor bytes_at(Value* values, std::size_t count) {
  return Tensor::over(values, DType::u8, {static_cast<std::int64_t>(count * sizeof(Value))});
}

template <typename Value>
std::vector<Value> gathered(const Group& group, Value own, const CallOptions& options) {
  // Shared, since an engine that has failed may still be using it.
  const auto size = static_cast<std::size_t>(group.size());
  const auto values = std::make_shared<std::vector<Value>>(size + 1, own);
  Tensor all = bytes_at(values->data(), size);
  Tensor mine = bytes_at(&values->back(), 1);
  all.owner = mine.owner = values;
  group.all_gather(all, mine, options);
  return {values->begin(), values->end() - 1};
}

std::vector<std::string> gathered_words(const Group& group, const std::string& own,
                                        const CallOptions& options) {
  Words words{};
  own.copy(words.data(), words.size() - 1);
  std::vector<std::string> all;
  for (const Words& each : gathered(group, words, options)) all.emplace_back(each.data());
  return all;
}

// Every rank has as many items.
std::size_t first_difference(const Group& group, const Intent& intent, const CallOptions& options) {
  std::vector<std::uint64_t> own(intent.items.size());
  std::ranges::transform(intent.items, own.begin(), digest_of);
  const auto digests = std::make_shared<std::vector<std::uint64_t>>(own);
  Tensor first_ranks = bytes_at(digests->data(), digests->size());
  first_ranks.owner = digests;
  group.broadcast(first_ranks, 0, options);
  const auto index =
      static_cast<std::size_t>(std::ranges::mismatch(own, *digests).in1 - own.begin());
  return std::min(std::ranges::min(gathered(group, index, options)), own.size() - 1);
}

}  // namespace

std::uint64_t Intent::digest() const {
  Digest digest;
  for (const Item& item : items) digest.add(digest_of(item));
  return digest.value();
}

void agree(const Group& group, const Intent& intent, Timeout timeout) {
  const CallOptions options{.blocking = true, .timeout = timeout};
  const Summary own{
      Digest().add(intent.number, intent.device.is_host(), intent.items.size()).value(),
      intent.digest(), intent.complaint.empty() ? 0U : 1U};
  const std::vector<Summary> all = gathered(group, own, options);
  const auto all_share = [&](std::uint64_t Summary::* field) {
    return std::ranges::all_of(all, [&](const Summary& each) { return each.*field == own.*field; });
  };
  const Members& members = group.state().health().members;

  if (!all_share(&Summary::call)) {
    const std::string call = text("copy_to of ", intent.items.size(), " tensors through ",
                                  intent.device.backend().name, " as copy ", intent.number);
    throw Disagreement::among(members, gathered_words(group, call, options));
  }
  if (!all_share(&Summary::items)) {
    const auto& [problem, name] = intent.items[first_difference(group, intent, options)];
    const std::string call = text("copy_to of ", name, ", ", problem.describe());
    throw Disagreement::among(members, gathered_words(group, call, options));
  }

  std::vector<int> unable;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (all[static_cast<std::size_t>(rank)].complains != 0) unable.push_back(rank);
  }
  if (unable.empty()) return;
  const auto complaints = gathered_words(group, intent.complaint, options);
  std::string message =
      text(members.name(unable.front()), " ", complaints[static_cast<std::size_t>(unable.front())]);
  if (unable.size() > 1) {
    message +=
        text("; pieces do not fit on ", members.name(std::span(unable).subspan(1)), " either");
  }
  throw Disagreement(message, members.in_job(unable));
}

}  // namespace headrace::shard
