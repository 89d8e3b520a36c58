// A failure or a kill at each file-system call in turn, and file systems that lack features.
#include <array>
#include <cerrno>
#include <csignal>

#include "faults/interpose.h"
#include "support/checkpoints.h"

namespace headrace::test {
namespace {

// Sanitized builds sample the calls.
constexpr int stride = sanitized ? 5 : 1;

struct Scenario {
  const char* name;
  bool has_old;       // step 1 is there, with a file of the user's in it
  std::int64_t step;  // what is saved, keeping one
  bool can_exchange;
};

void PrintTo(const Scenario& scenario, std::ostream* out) { *out << scenario.name; }

constexpr auto scenarios = std::to_array<Scenario>({{"FirstSave", false, 1, true},
                                                    {"KeepingOne", true, 2, true},
                                                    {"Replacing", true, 1, true},
                                                    {"ReplacingWithoutExchange", true, 1, false}});

class Saving : public WithDirectory, public testing::WithParamInterface<Scenario> {
 protected:
  static constexpr std::int64_t new_seed = 50;

  void reset() {
    fs::remove_all(base / "runs");
    if (!scenario.has_old) return;
    if (!fs::exists(base / "old")) {
      Checkpointer(base / "old").save(1, sample(1)).wait();
      write_file(base / "old/step-1/notes", "mine");
    }
    fs::create_directories(root);
    fs::copy(base / "old", root, fs::copy_options::recursive | fs::copy_options::create_hard_links);
  }

  // The scenario's file system, with `policy` on top.
  [[nodiscard]] Interposed interpose(const std::function<int(const Call&)>& policy) const {
    return Interposed([this, policy](const Call& call) {
      return call.name == "exchange" && !scenario.can_exchange ? EINVAL : policy(call);
    });
  }

  Task save(Checkpointer& checkpointer) const {
    return checkpointer.save(scenario.step, sample(new_seed), {.files = {{"config.json", "{}"}}});
  }

  void save_and_close() const {
    Checkpointer checkpointer(root, options);
    save(checkpointer);
    checkpointer.close();
  }

  testing::AssertionResult holds_new() { return cleanly(resumes_at(scenario.step, new_seed)); }

  testing::AssertionResult holds_old() {
    if (scenario.has_old) return cleanly(resumes_at(1));
    State state;
    return testing::AssertionResult(!Checkpointer(root).restore(state));
  }

  // Whatever came before, the next save works, clears up, and gives the user's file back.
  void expect_recovery(Checkpointer& checkpointer) {
    checkpointer.save(3, sample(3));
    checkpointer.close();
    EXPECT_TRUE(cleanly(resumes_at(3)));
    EXPECT_EQ(names_under(root / ".headrace"), Names{"lock"});
    Names expected{".headrace", "step-3"};
    if (scenario.has_old) {
      expected.insert("step-1");
      EXPECT_EQ(names_under(root / "step-1"), Names{"notes"});
    }
    EXPECT_EQ(names_under(root), expected);
  }

  const Scenario scenario = GetParam();
  const CheckpointerOptions options{
      .keep = Keep{}, .memory_budget = small_budget, .overwrite = true};

 private:
  [[nodiscard]] testing::AssertionResult cleanly(const testing::AssertionResult& result) const {
    return warnings.empty() ? result : testing::AssertionFailure() << warnings;
  }
};

TEST_P(Saving, AFailedCallIsNamedAndLeavesTheOldOrTheNewAsTheTaskSays) {
  for (const int code : {EIO, ENOSPC}) {
    if (code == ENOSPC && scenario.step != 2) continue;  // it takes the same paths
    for (int failing = 0; !HasFailure(); failing += stride) {
      reset();
      Checkpointer checkpointer(root, options);
      std::optional<Call> hit;
      std::vector<Error> errors;
      const auto succeeds = [&](const auto& work) {
        try {
          work();
          return true;
        } catch (const Error& error) {
          errors.push_back(error);
          return false;
        }
      };
      bool committed = false;
      {
        int calls = 0;
        const Interposed faults = interpose([&](const Call& call) {
          if (calls++ != failing) return proceed;
          hit = call;
          return code;
        });
        committed = succeeds([&] { save(checkpointer).wait(); });
        succeeds([&] { checkpointer.wait(); });
      }
      if (!hit) {
        EXPECT_GT(failing, 30);
        break;
      }
      SCOPED_TRACE(hit->name + " " + hit->path.string() + ", errno " + std::to_string(code));
      // A call that only reads is tried again.
      const bool may_pass = code == EIO && (hit->name == "open" || hit->name == "read" ||
                                            hit->path.filename() == "lock");
      EXPECT_TRUE(errors.size() == 1 || (errors.empty() && may_pass)) << errors.size();
      for (const Error& error : errors) {
        EXPECT_TRUE(error.kind() == Kind::storage && error.system_code() == code) << error.what();
        const fs::path& named = hit->target.empty() ? hit->path : hit->target;
        EXPECT_NE(std::string(error.what()).find(named), std::string::npos) << error.what();
      }
      EXPECT_TRUE(committed ? holds_new() : holds_old());
      expect_recovery(checkpointer);
    }
  }
}

TEST_P(Saving, ADiskThatFailsForGoodStillHoldsOneWholeCheckpoint) {
  for (int failing = 0, calls = 1; calls >= failing && !HasFailure(); failing += stride) {
    SCOPED_TRACE(failing);
    reset();
    Checkpointer checkpointer(root, options);
    calls = 0;
    bool failed = false;
    {
      const Interposed faults =
          interpose([&](const Call&) { return calls++ >= failing ? EIO : proceed; });
      failed = throws(Kind::storage, base.string(), [&] {
        save(checkpointer);
        checkpointer.wait();
      });
      EXPECT_NO_THROW(checkpointer.wait()) << "one cause was thrown twice";
    }
    EXPECT_TRUE(holds_new() || (failed && holds_old()));
    expect_recovery(checkpointer);
  }
}

TEST_P(Saving, AKillBeforeAnyCallLeavesOneWholeCheckpoint) {
  if (under_tsan) GTEST_SKIP() << "TSan allows no thread after a fork";
  for (int fatal = 0; !HasFailure(); fatal += stride) {
    SCOPED_TRACE(fatal);
    reset();
    const int status = in_child([&] {
      int calls = 0;
      const Interposed faults =
          interpose([&](const Call&) { return calls++ == fatal ? raise(SIGKILL) : proceed; });
      save_and_close();
    });
    if (status == 0) {
      EXPECT_GT(fatal, 30);
      break;
    }
    EXPECT_EQ(status, -SIGKILL);
    EXPECT_TRUE(holds_new() || holds_old());
    Checkpointer next(root, options);
    expect_recovery(next);
  }
}

TEST_P(Saving, InterruptedAndShortCallsAreCarriedOn) {
  reset();
  std::set<std::pair<std::string, fs::path>> interrupted;
  const Interposed faults = interpose([&](const Call& call) {
    if (call.name == "close") return proceed;  // which cannot be repeated
    if (interrupted.erase({call.name, call.path}) == 1) return cut_short;
    interrupted.emplace(call.name, call.path);
    return EINTR;
  });
  save_and_close();
  EXPECT_TRUE(holds_new());
}

TEST_P(Saving, MissingFeaturesAreDoneWithout) {
  using Lack = int (*)(const Call&);
  const std::array<Lack, 5> lacks{
      [](const Call& call) { return call.direct ? EINVAL : proceed; },
      [](const Call& call) {
        return call.direct && (call.name == "write" || call.name == "read") ? EINVAL : proceed;
      },
      [](const Call& call) {
        return call.name == "fsync" && fs::is_directory(call.path) ? EINVAL : proceed;
      },
      [](const Call& call) { return call.name == "fallocate" ? EOPNOTSUPP : proceed; },
      [](const Call& call) { return call.name == "flock" ? ENOSYS : proceed; }};
  for (const Lack& lack : lacks) {
    SCOPED_TRACE(&lack - lacks.data());
    reset();
    const Interposed faults = interpose(lack);
    save_and_close();
    EXPECT_TRUE(holds_new());
  }
}

TEST_P(Saving, AllIsSyncedBeforeTheCommitAndNothingIsRemovedUntilThatIs) {
  reset();
  std::vector<Call> calls;
  {
    const Interposed recorder = interpose([&](const Call& call) {
      calls.push_back(call);
      return proceed;
    });
    save_and_close();
  }
  const fs::path folder = root / ("step-" + std::to_string(scenario.step));
  std::set<fs::path> unsynced;
  enum class Stage : std::uint8_t { building, committed, durable } stage = Stage::building;
  for (const auto& [name, path, target, direct, offset, data] : calls) {
    SCOPED_TRACE(name + " " + path.string());
    if (stage == Stage::durable) {
      // Old files go only once their folder's departure cannot be undone by a power cut.
      if (name == "rename" && path.parent_path() == root) unsynced.insert(root);
      if (name == "fsync") unsynced.erase(path);
      EXPECT_TRUE(name != "remove" || unsynced.empty());
    } else if (name == "fsync") {
      unsynced.erase(path);
      if (stage == Stage::committed && path == root) stage = Stage::durable;
    } else if (target == folder) {
      EXPECT_EQ(unsynced, std::set<fs::path>());
      stage = Stage::committed;
    } else if (name == "write" || name == "ftruncate" || name == "fallocate") {
      unsynced.insert(path);
    } else if (name == "create" || name == "mkdir") {
      // The private folder's own listing does not have to last.
      if (path.parent_path() != root / ".headrace") unsynced.insert(path.parent_path());
      EXPECT_TRUE(path.native().starts_with(root.native()) || path == root.parent_path());
    } else {
      EXPECT_NE(name, "remove");
      EXPECT_TRUE(path.parent_path() != root || target.empty() ||
                  target == folder.string() + ".replaced");
    }
  }
  EXPECT_TRUE(stage == Stage::durable);
}

TEST_P(Saving, AFolderThatHoldsOnlyTheUsersFilesTakesTheCheckpointAndKeepsThem) {
  const fs::path notes = Checkpointer(root).path(scenario.step) / "notes";
  write_file(notes, "mine");
  const Interposed file_system = interpose([](const Call&) { return proceed; });
  save_and_close();
  EXPECT_TRUE(holds_new());
  EXPECT_EQ(read_file(notes), "mine");
}

INSTANTIATE_TEST_SUITE_P(Faults, Saving, testing::ValuesIn(scenarios),
                         testing::PrintToStringParamName());

using Restoring = WithDirectory;

TEST_F(Restoring, OnlyLostBytesAreAReasonToTakeAnOlderCheckpoint) {
  run({1, 2});
  for (const char* name : {"manifest.json", "model.safetensors"}) {
    const fs::path file = root / "step-2" / name;
    for (const char* failing : {"open", "read"}) {
      int code = EIO;
      const Interposed faults([&](const Call& call) {
        return call.name == failing && call.path == file ? code : proceed;
      });
      EXPECT_TRUE(resumes_at(1));
      EXPECT_TRUE(warned_of(file));
      for (const int passing_trouble : {EACCES, EMFILE, ENOMEM}) {
        code = passing_trouble;
        EXPECT_TRUE(throws(Kind::storage, file.string(), [&] { resumes_at(2); }));
      }
    }
  }
}

}  // namespace
}  // namespace headrace::test
