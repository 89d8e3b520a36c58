// Streams, events, captures and faults. Each stream is a thread that dawdles by the seed, so that
// work with no order between it runs in a different one for each seed.
//
// A device has one copy engine for each direction. As on an H100, an engine stays with a stream for
// as long as that has a copy ready, and only then goes to the stream that has waited longest.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "sim/core/captures.h"
#include "sim/core/work.h"

namespace headrace::sim {

// `device` is the one that is current on the calling thread. A null stream is its legacy stream,
// which is ordered against all blocking ones.
class Queues {
 public:
  void* create_stream(int device, bool blocking, int priority);
  void destroy_stream(int device, void* handle);
  int priority_of(int device, void* stream);
  void post(int device, void* stream, Work work);
  // Also follows the last that was posted in this series, on any stream. It cannot be captured.
  void post_in_series(int device, void* stream, void* series, std::function<void()> run);
  void synchronize_stream(int device, void* handle);
  // Waits for all that the device has been given, as freeing its memory does.
  void await_device(int device);
  // Turns that off, since one rank would wait for another's work, which waits for it in turn.
  void share_among_ranks(int device);

  void* create_event(int device);
  void destroy_event(void* handle);
  void record(int device, void* event, void* stream);
  void wait(int device, void* stream, void* event);
  void query_event(void* handle);
  void synchronize_event(void* handle);

  void close_gate(int device, void* stream);
  void gate_downloads(std::uint64_t ungated_bytes);
  void share_hardware_queue();
  void stall_engines();
  void open_gates();
  std::size_t engine_users();
  std::uint64_t longest_engine_wait();
  void drop_wait(std::uint64_t nth);
  void fault(int device);
  void throw_if_faulted(int device);

  void begin_capture(int device, void* stream, CaptureMode mode);
  // Gives the graph.
  void* end_capture(int device, void* stream);
  CaptureState capture_state(int device, void* stream);
  // A call that a capture may not survive, depending on its mode and the thread's.
  void unsafe_call(CaptureMode threads_mode);

 private:
  struct Stream;

  // The point at which a stream has finished this many jobs.
  struct Mark {
    std::shared_ptr<Stream> stream;
    std::uint64_t jobs = 0;

    [[nodiscard]] bool reached() const { return stream->finished >= jobs; }
  };

  struct Job {
    Work work{};
    std::vector<Mark> after{};
    std::uint64_t openings = 0;  // of the gates, that it waits for
  };

  struct Stream {
    int device = 0;
    int priority = 0;
    bool legacy = false;
    bool blocking = false;
    bool destroyed = false;
    std::deque<Job> jobs;
    std::uint64_t posted = 0;
    std::uint64_t finished = 0;
    std::condition_variable changed;
  };

  struct Event {
    int device = 0;
    std::optional<Mark> latest{};
  };

  struct Engine {
    const Stream* owner = nullptr;
    std::deque<const Stream*> waiting;
    std::uint64_t moved_bytes = 0;
  };

  using Lock = std::unique_lock<std::mutex>;

  // All but `serve` are called under the mutex.
  std::shared_ptr<Stream> start_stream(int device);
  std::shared_ptr<Stream> stream_of(int device, void* handle);
  Captures::Stream describe(int device, void* handle);
  Event& event_of(void* handle);
  Mark latest_record(void* event);
  Mark enqueue(int device, void* handle, Job job);
  void await(Lock& lock, const Mark& mark);
  [[nodiscard]] bool is_ready(const Job& job) const;
  // Blocks until the stream has the engine that this work needs. Null if it needs none.
  Engine* take_engine(Lock& lock, const Stream& stream, const Work& work);
  [[nodiscard]] bool has_copy_ready(const Stream& stream, Work::Kind kind) const;
  void serve(Stream& stream, std::uint64_t seed);

  std::mutex mutex_;
  std::condition_variable progress_;
  std::uintptr_t next_handle_ = 0x1000;  // never reused, so that a stale one is noticed
  std::map<void*, std::shared_ptr<Stream>> streams_;
  std::map<int, std::shared_ptr<Stream>> legacy_streams_;
  std::map<void*, Event> events_;
  std::uint64_t streams_started_ = 0;
  std::uint64_t openings_ = 0;
  std::uint64_t openings_for_downloads_ = 0;
  std::uint64_t ungated_bytes_ = 0;
  std::uint64_t openings_for_engines_ = 0;
  std::map<std::pair<int, Work::Kind>, Engine> engines_;
  std::uint64_t longest_engine_wait_ = 0;
  std::map<int, int> running_;  // jobs, by device
  std::set<int> faulted_;
  std::set<int> shared_;
  std::uint64_t waits_ = 0;
  std::uint64_t dropped_wait_ = 0;
  std::map<void*, Mark> series_;  // the last job of each, while it is pending
  Captures captures_;
  bool shares_hardware_queue_ = false;
  std::map<int, Mark> last_collectives_;  // by device, once that is set
};

}  // namespace headrace::sim
