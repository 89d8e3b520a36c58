// A failure at each of HIP's calls in turn, beneath the runtime, where every one can be reached.
#include <set>

#include "base/errors.h"
#include "runtime/builtin_backends.h"
#include "sim/fresh.h"

namespace headrace::test {
namespace {

// Stops at the first failure, and leaves behind what it has made.
void use_every_entry() {
  const hr_backend& table = hip_backend;
  const auto call = [&](auto entry, auto... arguments) {
    if (entry(1, arguments...) != HR_OK) fail(Kind::device, table.last_error());
  };
  alignas(4096) static std::uint64_t page[512];
  hr_stream stream = nullptr;
  hr_event event = nullptr;
  hr_graph graph = nullptr;
  void* plain = nullptr;
  void* pooled = nullptr;
  std::int32_t pinned = 0;

  call(table.stream_create, 0, &stream);
  call(table.allocate, 64U, &plain);
  EXPECT_EQ(table.numa_node(1), -1);
  call(table.allocate_on, stream, 64U, &pooled);
  call(table.pin, page, sizeof page);
  call(table.is_pinned, page, sizeof page, &pinned);
  const hr_box rows{page, plain, 2, 1, {4}, {8}, {4}};
  call(table.copy_boxes, stream, HR_TO_HOST, &rows, 1U);
  call(table.deallocate_on, stream, pooled);

  call(table.event_create, &event);
  hr_sim_close_gate(1, stream);
  call(table.event_record, event, stream);
  call(table.stream_wait, nullptr, event);
  hr_sim_open_gates();
  call(table.event_synchronize, event);
  call(table.event_destroy, event);

  call(table.capture_begin, stream);
  call(table.copy, stream, HR_FROM_HOST, plain, page, 64U);
  call(table.capture_retain, stream, [](void*) {}, nullptr);
  call(table.capture_end, stream, &graph);
  call(table.graph_launch, graph, stream);
  call(table.graph_destroy, graph);

  call(table.stream_synchronize, stream);
  call(table.stream_destroy, stream);
  call(table.unpin, page);
  call(table.deallocate, plain);
}

TEST(HipFailures, EachIsNamedOrDoesNoHarmAndTheDeviceStaysUsable) {
  constexpr int none_left = 3;
  std::set<std::string> unreached;
  for (const std::string& call : vendor().calls) {
    // The first few of those that every entry makes stand for the rest.
    for (std::uint64_t nth = 1; nth <= 4; ++nth) {
      const int status = in_child([&] {
        if (call == "hipMemcpy2DAsync") {  // which is for a device with no kernels
          fail_call("hipModuleLoadData");
          const Stream opening(gpu(1));
        }
        fail_call(call, nth);
        const auto failure = attempt(use_every_entry);
        if (hr_sim_disarm() == 0) _exit(failure ? 1 : none_left);
        if (failure) {
          EXPECT_TRUE(
              throws(Kind::device, call + " gave", [&] { std::rethrow_exception(failure); }));
        }
        hr_sim_open_gates();
        const Tensor tensor = allocate(Place::device, 100, gpu(1));
        fill(tensor, noise(100, nth));
        EXPECT_TRUE(same(contents(tensor), noise(100, nth)));
      });
      if (status == none_left && nth == 1) unreached.insert(call);
      if (status == none_left) break;
      EXPECT_EQ(status, 0) << call << " number " << nth;
    }
  }
  // These only clean up after another failure.
  EXPECT_EQ(unreached,
            (std::set<std::string>{"hipGetLastError", "hipHostFree", "hipUserObjectRelease"}));
}

}  // namespace
}  // namespace headrace::test
