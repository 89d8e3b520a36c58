// This file implements Peers with the collectives of a Group.
#include <numeric>
#include <utility>

#include "headrace/group.h"
#include "headrace/memory.h"

namespace headrace {
namespace {

// A program may use the same group for messages of its own, but is unlikely to choose this tag. It
// is small enough for every MPI.
constexpr int restore_tag = 16127;

// Returns a tensor that owns the message, because an abandoned engine may go on using its memory.
Tensor tensor_of(std::string message) {
  const auto owned = std::make_shared<std::string>(std::move(message));
  return Tensor::over(owned->data(), DType::u8, {std::ssize(*owned)}, {}, owned);
}

std::string message_of(const Tensor& tensor) {
  return tensor.bytes() == 0 ? ""
                             : std::string(static_cast<const char*>(tensor.data), tensor.bytes());
}

std::int64_t& word(const Tensor& words, int index = 0) {
  return static_cast<std::int64_t*>(words.data)[index];
}

class PeersInGroup final : public Peers {
 public:
  explicit PeersInGroup(Group group) : group_(std::move(group)) {}

  [[nodiscard]] int rank() const noexcept override { return group_.rank(); }
  [[nodiscard]] int size() const noexcept override { return group_.size(); }
  [[nodiscard]] bool uses_network() const noexcept override {
    return group_.engine() != "shared memory";
  }

  std::uint64_t any(std::uint64_t bits, Timeout timeout) override {
    word(own_) = static_cast<std::int64_t>(bits);
    group_.all_reduce(own_, Reduction::bit_or, within(timeout));
    return static_cast<std::uint64_t>(word(own_));
  }

  std::vector<std::string> gather(const std::string& message, Timeout timeout) override {
    word(own_) = std::ssize(message);
    group_.gather(on_root(), own_, 0, within(timeout));
    std::vector<Tensor> buffers;
    for (int each = 0; rank() == 0 && each < size(); ++each)
      buffers.push_back(empty(DType::u8, {word(all_, each)}));
    group_.gather(buffers, tensor_of(message), 0, within(timeout));

    std::vector<std::string> messages;
    messages.reserve(buffers.size());
    for (Tensor& buffer : buffers) messages.push_back(message_of(std::exchange(buffer, {})));
    return messages;
  }

  std::string scatter(const std::vector<std::string>& messages, Timeout timeout) override {
    std::vector<Tensor> parts;
    for (int each = 0; const std::string& message : messages) {
      word(all_, each++) = std::ssize(message);
      parts.push_back(tensor_of(message));
    }
    group_.scatter(own_, on_root(), 0, within(timeout));
    const Tensor buffer = empty(DType::u8, {word(own_)});
    group_.scatter(buffer, parts, 0, within(timeout));
    return message_of(buffer);
  }

  void send_receive(const Tensor& sent, int to, const Tensor& received, int from,
                    Timeout timeout) override {
    std::vector<Message> sends;
    std::vector<Message> receives;
    if (sent.data != nullptr) sends.push_back({sent, to, restore_tag});
    if (received.data != nullptr) receives.push_back({received, from, restore_tag});
    group_.batch_send_receive(sends, receives, within(timeout));
  }

  std::unique_ptr<Peers> another() override {
    std::vector<int> ranks(static_cast<std::size_t>(size()));
    std::iota(ranks.begin(), ranks.end(), 0);
    return peers_in(*group_.subgroup(ranks));
  }

 private:
  static CallOptions within(Timeout timeout) { return {.blocking = true, .timeout = timeout}; }
  [[nodiscard]] Tensors on_root() const { return rank() == 0 ? Tensors(all_) : Tensors(); }

  Group group_;
  Tensor own_ = empty(DType::i64, {1});
  Tensor all_ = empty(DType::i64, {group_.size()});
};

}  // namespace

std::unique_ptr<Peers> peers_in(Group group) {
  return std::make_unique<PeersInGroup>(std::move(group));
}

}  // namespace headrace
