#include "headrace/reducer.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <ranges>
#include <utility>

#include "base/errors.h"
#include "base/wait_context.h"
#include "comm/group_state.h"
#include "reducer/bucket.h"
#include "reducer/divergence_sampler.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

using Indices = std::vector<std::size_t>;

// Holds what a rank reports about one parameter at the end of a step. The reports of all ranks are
// combined with a bitwise OR. A sample is therefore sent with its complement: afterwards the two
// share a bit only if two ranks had different samples.
struct ParameterStatus {
  std::uint64_t has_gradient : 8;
  std::uint64_t notes : 8;
  std::uint64_t sample : 24;
  std::uint64_t complement : 24;
};
static_assert(sizeof(ParameterStatus) == sizeof(std::int64_t));
constexpr std::uint64_t sample_mask = (1 << 24) - 1;

// Returns `words` reduced over all ranks. The tensor owns its memory, because an abandoned engine
// may go on using it.
template <typename Word>
std::vector<Word> combined(const Group& group, std::vector<Word> words, Reduction reduction) {
  const auto owned = std::make_shared<std::vector<Word>>(std::move(words));
  group.all_reduce(Tensor::over(owned->data(), DType::i64, {std::ssize(*owned)}, {}, owned),
                   reduction, {.blocking = true});
  return std::move(*owned);
}

}  // namespace

struct Reducer::Impl {
  // Holds the state of the training step in progress.
  struct Step {
    explicit Step(std::size_t parameters)
        : gradients(parameters), arrival_order(parameters), notes(parameters) {}

    // Each gradient is held until its bucket starts.
    std::vector<std::optional<Gradient>> gradients;
    // Gradients are numbered from 1 as they arrive, and 0 means that there is none.
    std::vector<std::int64_t> arrival_order;
    std::vector<Notes> notes;
    std::int64_t arrived = 0;
    // This is the first member of the next bucket whose gradient may be missing.
    std::size_t member = 0;
    // There is one task for each bucket that has started.
    std::vector<Task> tasks;
  };

  Impl(Group given_group, std::vector<Parameter> given, ReducerOptions given_options)
      : group(std::move(given_group)),
        parameters(std::move(given)),
        options(std::move(given_options)),
        places(parameters.size()),
        step(parameters.size()) {}

  void check_index(std::size_t index) const {
    if (index >= parameters.size())
      fail(Kind::invalid, "there is no parameter ", index, " in a reducer of ", parameters.size());
  }

  void start_all(Step& ending, std::span<const Stream> streams) {
    while (ending.tasks.size() < buckets.size()) {
      ending.tasks.push_back(
          buckets[ending.tasks.size()].average(group, ending.gradients, streams));
    }
  }

  std::vector<ParameterStatus> exchange_statuses(const Step& ending,
                                                 std::span<const std::uint64_t> samples) const;
  void add_buckets(std::vector<std::int64_t> arrival_order);
  [[nodiscard]] std::vector<Indices> fixed_buckets() const;
  [[noreturn]] void throw_divergence(std::size_t index, std::uint64_t sample) const;

  Group group;
  std::vector<Parameter> parameters;
  ReducerOptions options;
  std::deque<Bucket> buckets;  // They are in the order in which they start.
  std::vector<const Place*> places;
  DivergenceSampler sampler;
  Step step;
};

std::vector<ParameterStatus> Reducer::Impl::exchange_statuses(
    const Step& ending, std::span<const std::uint64_t> samples) const {
  std::vector<ParameterStatus> statuses(parameters.size());
  for (std::size_t i = 0; i < statuses.size(); ++i) {
    const std::uint64_t sample = samples.empty() ? 0 : samples[i];
    statuses[i] = {ending.arrival_order[i] != 0, ending.notes[i], sample & sample_mask,
                   ~sample & sample_mask};
  }
  return combined(group, std::move(statuses), Reduction::bit_or);
}

// Returns the buckets for engines whose sums depend on the layout. They follow the reverse of the
// model's order, so that the results do not depend on what any step did.
std::vector<Indices> Reducer::Impl::fixed_buckets() const {
  Indices order;
  std::vector<Indices> alone;
  for (std::size_t i = parameters.size(); i-- > 0;) {
    if (is_layout_independent(group, parameters[i].like.device)) continue;
    (parameters[i].sparse ? alone.emplace_back() : order).push_back(i);
  }
  auto cut = cut_into_buckets(parameters, order, options.first_bucket_bytes, options.bucket_bytes);
  cut.insert(cut.end(), alone.begin(), alone.end());
  return cut;
}

void Reducer::Impl::add_buckets(std::vector<std::int64_t> arrival_order) {
  const timeline::Span span("make buckets");
  arrival_order = combined(group, std::move(arrival_order), Reduction::max);
  const auto is_new = [&](std::size_t index) {
    return arrival_order[index] != 0 && places[index] == nullptr;
  };

  Indices order;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (is_new(i) && is_layout_independent(group, parameters[i].like.device)) order.push_back(i);
  }
  std::ranges::stable_sort(order, {}, [&](std::size_t index) { return arrival_order[index]; });
  const std::size_t first_bytes =
      buckets.empty() ? options.first_bucket_bytes : options.bucket_bytes;
  auto added = cut_into_buckets(parameters, order, first_bytes, options.bucket_bytes);
  for (Indices& members : fixed_buckets()) {
    if (std::ranges::any_of(members, is_new)) added.push_back(std::move(members));
  }

  // A bucket delays all later ones, so new buckets start in the order in which they filled. Those
  // that did not fill go last.
  const auto filled_at = [&](const Indices& members) {
    std::int64_t last = 0;
    for (const std::size_t index : members)
      last = std::max(last, arrival_order[index] == 0 ? INT64_MAX : arrival_order[index]);
    return last;
  };
  std::ranges::stable_sort(added, {}, filled_at);
  for (Indices& members : added) {
    const Bucket& bucket =
        buckets.emplace_back(buckets.size(), std::move(members), parameters, options);
    for (std::size_t i = 0; i < bucket.members().size(); ++i)
      places[bucket.members()[i]] = &bucket.places()[i];
  }
}

void Reducer::Impl::throw_divergence(std::size_t index, std::uint64_t sample) const {
  const Members& members = group.state().status().members;
  std::vector<std::uint64_t> all(members.job_ranks.size());
  all[static_cast<std::size_t>(members.rank)] = sample;
  all = combined(group, std::move(all), Reduction::bit_or);
  std::vector<int> diverged;
  for (int rank = 0; const std::uint64_t each : all) {
    if (each != all.front()) diverged.push_back(rank);
    ++rank;
  }
  throw RankError(text("the ranks have drifted apart: '", parameters[index].name, "' on ",
                       members.name(diverged), " differs from that on ", members.name(0),
                       "; every rank must make the same updates"),
                  members.in_job(diverged));
}

Reducer::Reducer(Group group, std::vector<Parameter> parameters, ReducerOptions options) {
  for (Parameter& parameter : parameters) {
    parameter.like.validate();
    parameter.like.owner = nullptr;
    Request{Operation::all_reduce, {&parameter.like, 1}, {}, Reduction::average}.validate();
  }
  impl_ = std::make_unique<Impl>(std::move(group), std::move(parameters), std::move(options));
}

Reducer::~Reducer() = default;

std::vector<std::size_t> Reducer::ready(std::size_t index, Tensor gradient,
                                        const std::optional<Stream>& stream) {
  Impl& self = *impl_;
  Impl::Step& step = self.step;
  self.check_index(index);
  gradient.validate();
  const auto& [name, like, sparse] = self.parameters[index];
  if (gradient.dtype != like.dtype || gradient.shape != like.shape ||
      gradient.device != like.device) {
    fail(Kind::invalid, "'", name, "' is ", describe(like.dtype, like.shape), " on ",
         like.device.name(), ", but its gradient is ", describe(gradient.dtype, gradient.shape),
         " on ", gradient.device.name());
  }
  if (step.arrival_order[index] != 0)
    fail(Kind::invalid, "'", name, "' already has a gradient in this step; call finish first");
  step.arrival_order[index] = ++step.arrived;
  step.gradients[index] = {std::move(gradient), stream};

  Indices started;
  while (step.tasks.size() < self.buckets.size()) {
    Bucket& due = self.buckets[step.tasks.size()];
    const Indices& members = due.members();
    while (step.member < members.size() && step.arrival_order[members[step.member]] != 0)
      ++step.member;
    if (step.member < members.size()) break;
    step.member = 0;
    step.tasks.push_back(due.average(self.group, step.gradients, {}));
    started.insert(started.end(), members.begin(), members.end());
  }
  return started;
}

void Reducer::note(std::size_t index, Notes notes) {
  impl_->check_index(index);
  impl_->step.notes[index] |= notes;
}

std::vector<Reducer::Outcome> Reducer::finish(std::span<const Stream> streams,
                                              std::span<const Tensor> values) {
  Impl& self = *impl_;
  const std::size_t count = self.parameters.size();
  if (!values.empty() && values.size() != count) {
    fail(Kind::invalid, "finish needs a value for each of ", count, " parameters, or none, not ",
         values.size());
  }
  const timeline::Span span("finish averaging");
  const WaitContext context("the averaging of gradients",
                            "Every rank has to run each backward pass outside no_sync().");
  Impl::Step ending = std::exchange(self.step, Impl::Step(count));
  self.start_all(ending, streams);
  const std::vector<std::uint64_t> samples = self.sampler.take(values, streams);
  const std::vector<ParameterStatus> statuses = self.exchange_statuses(ending, samples);

  std::vector<Outcome> outcomes;
  outcomes.reserve(count);
  bool all_placed = true;
  for (const ParameterStatus& parameter : statuses) {
    all_placed =
        all_placed && (parameter.has_gradient == 0 || self.places[outcomes.size()] != nullptr);
    outcomes.push_back({parameter.has_gradient != 0, static_cast<Notes>(parameter.notes)});
  }
  if (!all_placed) {
    self.add_buckets(ending.arrival_order);
    self.start_all(ending, streams);
  }

  for (const Task& task : ending.tasks) {
    const auto stream = std::ranges::find(streams, task.device(), &Stream::device);
    if (stream != streams.end() && !task.device().is_host()) {
      self.group.state().status().unobserved->track(task);
      task.wait_on(*stream);
    } else {
      self.group.state().status().settle(task);
      task.wait();
    }
  }
  const auto diverged = std::ranges::find_if(
      statuses, [](const ParameterStatus& each) { return (each.sample & each.complement) != 0; });
  if (diverged != statuses.end()) {
    const auto index = static_cast<std::size_t>(diverged - statuses.begin());
    self.throw_divergence(index, samples.empty() ? 0 : samples[index]);
  }
  return outcomes;
}

const Reducer::Place& Reducer::place(std::size_t index) const {
  impl_->check_index(index);
  if (impl_->places[index] == nullptr)
    fail(Kind::invalid, "'", impl_->parameters[index].name,
         "' has no place until a step with a gradient for it has finished");
  return *impl_->places[index];
}

}  // namespace headrace
