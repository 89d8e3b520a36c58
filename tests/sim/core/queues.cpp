#include "sim/core/queues.h"

#include <algorithm>
#include <chrono>
#include <random>
#include <thread>
#include <utility>

#include "sim/control.h"
#include "sim/core/rules.h"

namespace headrace::sim {

void* Queues::create_stream(int device, bool blocking, int priority) {
  const Lock lock(mutex_);
  void* handle = reinterpret_cast<void*>(next_handle_++);
  const auto& stream = streams_[handle] = start_stream(device);
  stream->blocking = blocking;
  stream->priority = priority;
  return handle;
}

void Queues::destroy_stream(int device, void* handle) {
  const Lock lock(mutex_);
  const auto stream = stream_of(device, handle);
  if (stream->legacy) refuse(Refusal::invalid_handle, "the legacy stream is destroyed");
  captures_.forget_stream(handle);
  stream->destroyed = true;
  stream->changed.notify_one();
  streams_.erase(handle);
}

int Queues::priority_of(int device, void* stream) {
  const Lock lock(mutex_);
  return stream_of(device, stream)->priority;
}

void Queues::post(int device, void* stream, Work work) {
  const Lock lock(mutex_);
  if (captures_.take(describe(device, stream), work)) return;
  std::uint64_t openings = 0;
  if (work.kind == Work::Kind::download) {
    if (work.bytes > ungated_bytes_) openings = openings_for_downloads_;
    ungated_bytes_ -= std::min<std::uint64_t>(ungated_bytes_, work.bytes);
  }
  const bool takes_turns = shares_hardware_queue_ && work.kind == Work::Kind::collective;
  Job job{.work = std::move(work), .openings = openings};
  const auto last = last_collectives_.find(device);
  if (takes_turns && last != last_collectives_.end()) job.after = {last->second};
  const Mark mark = enqueue(device, stream, std::move(job));
  if (takes_turns) last_collectives_.insert_or_assign(device, mark);
}

void Queues::share_hardware_queue() {
  const Lock lock(mutex_);
  shares_hardware_queue_ = true;
}

void Queues::post_in_series(int device, void* stream, void* series, std::function<void()> run) {
  const Lock lock(mutex_);
  std::erase_if(series_, [](const auto& each) { return each.second.reached(); });
  Job job{.work = {.run = std::move(run)}};
  if (const auto last = series_.find(series); last != series_.end()) job.after = {last->second};
  series_.insert_or_assign(series, enqueue(device, stream, std::move(job)));
}

void Queues::synchronize_stream(int device, void* handle) {
  Lock lock(mutex_);
  await(lock, enqueue(device, handle, {}));
}

void Queues::await_device(int device) {
  Lock lock(mutex_);
  if (shared_.contains(device)) return;
  const auto legacy = stream_of(device, nullptr);
  std::vector<Mark> ends{{legacy, legacy->posted}};
  for (const auto& [handle, stream] : streams_) {
    if (stream->device == device) ends.push_back({stream, stream->posted});
  }
  progress_.wait(lock, [&] { return std::ranges::all_of(ends, &Mark::reached); });
}

void Queues::share_among_ranks(int device) {
  const Lock lock(mutex_);
  shared_.insert(device);
}

void* Queues::create_event(int device) {
  const Lock lock(mutex_);
  return events_.emplace(reinterpret_cast<void*>(next_handle_++), Event{device}).first->first;
}

void Queues::destroy_event(void* handle) {
  const Lock lock(mutex_);
  event_of(handle);
  captures_.forget_event(handle);
  events_.erase(handle);
}

void Queues::record(int device, void* event, void* stream) {
  const Lock lock(mutex_);
  Event& recorded = event_of(event);
  if (recorded.device != device) {
    refuse(Refusal::invalid_handle, "an event is recorded on another device's stream");
  }
  if (recorded.latest && !recorded.latest->reached()) violation("a pending event is re-recorded");
  recorded.latest.reset();
  if (captures_.take_record(describe(device, stream), event)) return;
  recorded.latest = enqueue(device, stream, {});
}

void Queues::wait(int device, void* stream, void* event) {
  const Lock lock(mutex_);
  event_of(event);
  if (++waits_ == dropped_wait_) return;
  if (captures_.take_wait(describe(device, stream), event)) return;
  enqueue(device, stream, {.after = {latest_record(event)}});
}

void Queues::query_event(void* handle) {
  const Lock lock(mutex_);
  captures_.check_host_wait(handle);
  const Mark mark = latest_record(handle);
  if (faulted_.contains(mark.stream->device)) throw Refusal(Refusal::fault);
  if (!mark.reached()) throw Refusal(Refusal::not_ready);
}

void Queues::synchronize_event(void* handle) {
  Lock lock(mutex_);
  captures_.check_host_wait(handle);
  await(lock, latest_record(handle));
}

void Queues::close_gate(int device, void* stream) {
  const Lock lock(mutex_);
  enqueue(device, stream, {.openings = openings_ + 1});
}

void Queues::gate_downloads(std::uint64_t ungated_bytes) {
  const Lock lock(mutex_);
  ungated_bytes_ = ungated_bytes;
  openings_for_downloads_ = openings_ + 1;
}

void Queues::stall_engines() {
  const Lock lock(mutex_);
  openings_for_engines_ = openings_ + 1;
  longest_engine_wait_ = 0;
}

std::size_t Queues::engine_users() {
  const Lock lock(mutex_);
  std::size_t users = 0;
  for (const auto& [key, engine] : engines_) {
    users += engine.waiting.size() + (engine.owner != nullptr ? 1 : 0);
  }
  return users;
}

std::uint64_t Queues::longest_engine_wait() {
  const Lock lock(mutex_);
  return longest_engine_wait_;
}

void Queues::open_gates() {
  const Lock lock(mutex_);
  ++openings_;
  progress_.notify_all();
}

void Queues::drop_wait(std::uint64_t nth) {
  const Lock lock(mutex_);
  dropped_wait_ = waits_ + nth;
}

void Queues::fault(int device) {
  Lock lock(mutex_);
  // Whoever hears of the fault may free memory at once.
  progress_.wait(lock, [&] { return running_[device] == 0; });
  faulted_.insert(device);
  progress_.notify_all();
}

void Queues::throw_if_faulted(int device) {
  const Lock lock(mutex_);
  if (faulted_.contains(device)) throw Refusal(Refusal::fault);
}

void Queues::begin_capture(int device, void* stream, CaptureMode mode) {
  const Lock lock(mutex_);
  captures_.begin(describe(device, stream), mode);
}

void* Queues::end_capture(int device, void* stream) {
  const Lock lock(mutex_);
  return captures_.end(describe(device, stream));
}

CaptureState Queues::capture_state(int device, void* stream) {
  const Lock lock(mutex_);
  return captures_.state_of(describe(device, stream));
}

void Queues::unsafe_call(CaptureMode threads_mode) {
  const Lock lock(mutex_);
  captures_.check_unsafe_call(threads_mode);
}

std::shared_ptr<Queues::Stream> Queues::start_stream(int device) {
  auto stream = std::make_shared<Stream>();
  stream->device = device;
  const std::uint64_t seed = (settings().seed << 32) + streams_started_++;
  std::thread([this, stream, seed] { serve(*stream, seed); }).detach();
  return stream;
}

std::shared_ptr<Queues::Stream> Queues::stream_of(int device, void* handle) {
  if (handle == nullptr) {
    auto& legacy = legacy_streams_[device];
    if (!legacy) (legacy = start_stream(device))->legacy = true;
    return legacy;
  }
  const auto found = streams_.find(handle);
  if (found == streams_.end() || found->second->device != device) {
    refuse(Refusal::invalid_handle, "a stream is destroyed, or is not of the current device");
  }
  return found->second;
}

Captures::Stream Queues::describe(int device, void* handle) {
  const auto stream = stream_of(device, handle);
  return {handle, device, stream->blocking, stream->priority};
}

Queues::Event& Queues::event_of(void* handle) {
  const auto found = events_.find(handle);
  if (found == events_.end()) refuse(Refusal::invalid_handle, "an event is destroyed or unknown");
  return found->second;
}

Queues::Mark Queues::latest_record(void* event) {
  const auto& latest = event_of(event).latest;
  if (!latest) refuse(Refusal::invalid_handle, "an event is waited for before it is recorded");
  return *latest;
}

Queues::Mark Queues::enqueue(int device, void* handle, Job job) {
  const auto stream = stream_of(device, handle);
  captures_.check_uncapturable(describe(device, handle));
  if (stream->blocking) {
    const auto legacy = stream_of(device, nullptr);
    job.after.push_back({legacy, legacy->posted});
  } else if (stream->legacy) {
    for (const auto& [unused, other] : streams_) {
      if (other->blocking && other->device == device) job.after.push_back({other, other->posted});
    }
  }
  stream->jobs.push_back(std::move(job));
  stream->changed.notify_one();
  return {stream, ++stream->posted};
}

void Queues::await(Lock& lock, const Mark& mark) {
  progress_.wait(lock, [&] { return mark.reached(); });
  if (faulted_.contains(mark.stream->device)) throw Refusal(Refusal::fault);
}

bool Queues::is_ready(const Job& job) const {
  return openings_ >= job.openings && std::ranges::all_of(job.after, &Mark::reached);
}

Queues::Engine* Queues::take_engine(Lock& lock, const Stream& stream, const Work& work) {
  if (work.kind != Work::Kind::download && work.kind != Work::Kind::upload) return nullptr;
  Engine& engine = engines_[{stream.device, work.kind}];
  if (engine.owner != &stream) {
    const std::uint64_t before = engine.moved_bytes;
    engine.waiting.push_back(&stream);
    progress_.wait(lock,
                   [&] { return engine.owner == nullptr && engine.waiting.front() == &stream; });
    engine.waiting.pop_front();
    engine.owner = &stream;
    longest_engine_wait_ = std::max(longest_engine_wait_, engine.moved_bytes - before);
  }
  progress_.wait(
      lock, [&] { return faulted_.contains(stream.device) || openings_ >= openings_for_engines_; });
  return &engine;
}

// Neither an event nor a wait that is already over makes the engine leave, but a kernel does. We
// assume the worst of other operations, such as the write by which HIP reports an event.
bool Queues::has_copy_ready(const Stream& stream, Work::Kind kind) const {
  for (const Job& job : stream.jobs) {
    if (!is_ready(job)) return false;
    if (job.work.run && job.work.kind != Work::Kind::uncapturable) return job.work.kind == kind;
  }
  return false;
}

void Queues::serve(Stream& stream, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Lock lock(mutex_);
  for (bool rested = true;; rested = rested || stream.jobs.empty()) {
    stream.changed.wait(lock, [&] { return stream.destroyed || !stream.jobs.empty(); });
    if (stream.jobs.empty()) return;
    Job job = std::move(stream.jobs.front());
    stream.jobs.pop_front();
    progress_.wait(lock, [&] { return faulted_.contains(stream.device) || is_ready(job); });
    Engine* engine = take_engine(lock, stream, job.work);

    if (job.work.run && !faulted_.contains(stream.device)) {
      ++running_[stream.device];
      lock.unlock();
      // Often at the start of a burst and seldom within one, so that long ones stay quick.
      if (random() % (std::exchange(rested, false) ? 2 : 64) == 0) {
        std::this_thread::sleep_for(std::chrono::microseconds(8 << (random() % 7)));
      }
      bool faults = false;
      try {
        job.work.run();
      } catch (const Refusal&) {
        faults = true;
      }
      lock.lock();
      if (faults) faulted_.insert(stream.device);
      --running_[stream.device];
    }
    if (engine != nullptr) {
      engine->moved_bytes += job.work.bytes;
      if (!has_copy_ready(stream, job.work.kind)) engine->owner = nullptr;
    }
    job = {};  // its claims on memory end before anyone can see that it has
    ++stream.finished;
    progress_.notify_all();
  }
}

extern "C" {

void hr_sim_fault(int32_t device) { the<Queues>().fault(device); }

void hr_sim_close_gate(int32_t device, hr_stream stream) {
  the<Queues>().close_gate(device, stream);
}

void hr_sim_gate_downloads() { the<Queues>().gate_downloads(0); }

void hr_sim_gate_downloads_after(uint64_t bytes) { the<Queues>().gate_downloads(bytes); }

void hr_sim_stall_engines() { the<Queues>().stall_engines(); }

size_t hr_sim_engine_users() { return the<Queues>().engine_users(); }

uint64_t hr_sim_longest_engine_wait() { return the<Queues>().longest_engine_wait(); }

void hr_sim_share_hardware_queue() { the<Queues>().share_hardware_queue(); }

void hr_sim_open_gates() { the<Queues>().open_gates(); }

void hr_sim_drop_wait(uint64_t nth) { the<Queues>().drop_wait(nth); }

}  // extern "C"
}  // namespace headrace::sim
