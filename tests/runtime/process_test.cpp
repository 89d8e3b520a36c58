// What belongs to the whole process: its back ends, its threads, and what a fork inherits.
#include <pthread.h>

#include <csignal>
#include <optional>

#include "headrace/transfer.h"
#include "support/layouts.h"

namespace headrace::test {
namespace {

hr_backend table_named(const char* name) {
  hr_backend table = Device().backend();
  table.name = name;
  return table;
}

TEST(Devices, NamesAreParsedAndWrongOnesAreExplained) {
  EXPECT_EQ(Device("cpu"), Device());
  EXPECT_EQ(Device("cpu:0").name(), "cpu");
  EXPECT_EQ(mock_device().name(), "mock:0");
  EXPECT_TRUE(throws(Kind::invalid, "no back end named 'tpu'", [] { Device{"tpu"}; }));
  EXPECT_TRUE(throws(Kind::invalid, "no cpu:1; this machine has 1", [] { Device{"cpu:1"}; }));
  EXPECT_TRUE(throws(Kind::invalid, "no cpu:-1", [] { Device{"cpu:-1"}; }));
  for (const char* name : {"cpu:", "cpu:0x", "cpu:99999999999"}) {
    EXPECT_TRUE(throws(Kind::invalid, "is not a device", [&] { Device{name}; })) << name;
  }
}

TEST(Devices, AMissingDriverCountsAsNoDevicesAndExplainsItselfOnUse) {
  hr_backend table = table_named("absent");
  table.device_count = [](int32_t*) { return HR_UNAVAILABLE; };
  table.last_error = [] { return "no driver here"; };
  register_backend(table);
  EXPECT_EQ(Device::count("absent"), 0);
  EXPECT_TRUE(throws(Kind::device, "no driver here", [] { Device{"absent"}; }));
}

TEST(Registration, AnUnusableTableIsRefused) {
  const auto refused = [](std::string_view words, void (*spoil)(hr_backend&)) {
    hr_backend table = table_named("invalid");
    spoil(table);
    return throws(Kind::invalid, words, [&] { register_backend(table); });
  };
  EXPECT_TRUE(refused("too short", [](hr_backend& t) { t.size = offsetof(hr_backend, copy); }));
  EXPECT_TRUE(refused("ABI", [](hr_backend& t) { ++t.abi; }));
  EXPECT_TRUE(refused("required entry", [](hr_backend& t) { t.stream_wait = nullptr; }));
  EXPECT_TRUE(refused("required entry", [](hr_backend& t) { t.name = nullptr; }));
  EXPECT_TRUE(refused("already a back end named 'cpu'", [](hr_backend& t) { t.name = "cpu"; }));
  EXPECT_TRUE(throws(Kind::invalid, "no back end named", [] { Device{"invalid"}; }));
}

TEST(Registration, EntriesPastATablesSizeAreNullAndUnknownOnesAreIgnored) {
  const hr_backend& minimal = minimal_device().backend();
  EXPECT_TRUE(!minimal.event_query && !minimal.copy_boxes && !minimal.fingerprint && !minimal.call);

  struct {
    hr_backend known = table_named("newer");
    void* unknown = nullptr;
  } newer;
  newer.known.size = sizeof newer;
  register_backend(newer.known);
  EXPECT_NO_THROW(Stream(Device("newer")).synchronize());
}

TEST(Registration, TheNameIsCopiedWithTheTable) {
  {
    std::string name = "a name that its owner goes on to change";
    register_backend(table_named(name.c_str()));
    name[0] = 'A';
  }
  EXPECT_EQ(Device::count("a name that its owner goes on to change"), 1);
}

TEST(Threads, OursLeaveSignalsToTheProgram) {
  sigset_t blocked{};
  submit(Stream(), {.run = [&] { pthread_sigmask(SIG_BLOCK, nullptr, &blocked); }}).wait();
  EXPECT_TRUE(sigismember(&blocked, SIGINT) == 1 && sigismember(&blocked, SIGTERM) == 1);
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  EXPECT_EQ(sigismember(&blocked, SIGINT), 0);
}

TEST(Fork, TheChildStartsAfreshAndTheParentsWorkGoesOn) {
  if (under_tsan) GTEST_SKIP() << "TSan allows no thread after a fork";
  const Bytes pattern = noise(1000, 1);
  const Tensor source = allocate(Place::pageable, pattern.size());
  const Tensor out = allocate(Place::pageable, pattern.size());
  fill(source, pattern);
  std::optional<Stream> stream = Stream();
  Moved pinned = offload(source);
  pinned.task.wait();
  Gate gate(*stream);
  std::optional<Task> pending = copy(out, source, {.follows = {*stream}});

  const int status = in_child([&] {
    EXPECT_TRUE(throws(Kind::invalid, "parent process", [&] { stream->synchronize(); }));
    EXPECT_TRUE(throws(Kind::invalid, "parent process", [&] { pending->wait(); }));
    EXPECT_TRUE(
        throws(Kind::invalid, "parent process", [&] { submit(Stream(), {.after = {*pending}}); }));
    pinned.task.wait();
    pinned = {};
    pending.reset();
    stream.reset();
    copy(out, offload(source).tensor).wait();
    drain();
    EXPECT_TRUE(same(contents(out), pattern));
  });
  EXPECT_EQ(status, 0);
  EXPECT_FALSE(pending->done());
  gate.open();
  pending->wait();
  EXPECT_TRUE(same(contents(out), pattern));
  EXPECT_TRUE(same(contents(pinned.tensor), pattern));
}

}  // namespace
}  // namespace headrace::test
