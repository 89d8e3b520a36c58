// What NFS, Lustre and FUSE mounts do that a local disk does not, injected into the system calls.
#include <fcntl.h>

#include <atomic>
#include <cerrno>

#include "base/errors.h"
#include "faults/interpose.h"
#include "support/checkpoints.h"
#include "support/ranks.h"

namespace headrace::test {
namespace {

using Mounts = WithDirectory;

constexpr int enotsupp = 524;

TEST_F(Mounts, WithoutLocksOrPreallocationSavesWork) {
  std::int64_t step = 0;
  for (const int code : {ENOLCK, enotsupp}) {
    const Interposed mount([&](const Call& call) {
      return call.name == "flock" || call.name == "fallocate" ? code : proceed;
    });
    run({++step});
    EXPECT_TRUE(resumes_at(step));
  }
}

TEST_F(Mounts, WithoutLocksTheSecondWriterToCommitIsRefused) {
  const Interposed mount([](const Call& call) { return call.name == "flock" ? ENOLCK : proceed; });
  Checkpointer first(root, {.keep = Keep{}});
  Checkpointer second(root, {.keep = Keep{}});
  first.save(1, sample(1));
  first.wait();
  State state = sample(unsaved);
  second.restore(state);
  second.save(2, sample(2));
  second.wait();
  EXPECT_TRUE(throws(Kind::storage, "another job has committed step 2",
                     [&] { first.save(3, sample(3)).wait(); }));
  EXPECT_TRUE(resumes_at(2));
}

TEST_F(Mounts, AFileThatAReaderHasOpenIsDeletedByALaterSave) {
  for (const bool renames : {true, false}) {
    fs::remove_all(root);
    Checkpointer job(root, {.keep = Keep{}});
    job.save(1, sample(1));
    {
      // NFS renames such a file, and then refuses to delete it. Other mounts only refuse.
      const Interposed mount([&](const Call& call) {
        if (call.name != "remove") return proceed;
        if (call.path.filename() != "model.safetensors") {
          return call.path.filename().native().starts_with(".nfs") ? EBUSY : proceed;
        }
        if (renames) fs::create_hard_link(call.path, call.path.parent_path() / ".nfs0001");
        return renames ? proceed : EBUSY;
      });
      job.save(2, sample(2));
      job.wait();
    }
    EXPECT_EQ(names_under(root), (Names{".headrace", "step-2"}));
    EXPECT_EQ(names_under(root / ".headrace"), (Names{"lock", "removing-step-1"}));
    job.save(3, sample(3));
    job.close();
    EXPECT_EQ(names_under(root), (Names{".headrace", "step-3"}));
    EXPECT_EQ(names_under(root / ".headrace"), Names{"lock"});
  }
}

TEST_F(Mounts, AStepThatIsInUseStaysUntilALaterSave) {
  Checkpointer job(root, {.keep = Keep{}});
  {
    const Interposed mount([&](const Call& call) {
      return call.name == "rename" && call.path == root / "step-1" ? EBUSY : proceed;
    });
    for (const int step : {1, 2, 3}) job.save(step, sample(step));
    job.wait();
  }
  EXPECT_EQ(steps(), (Steps{1, 3}));
  job.save(4, sample(4)).wait();
  EXPECT_EQ(steps(), Steps{4});
}

TEST_F(Mounts, OneFailedReadOrOpenIsNotDamage) {
  run({1, 2});
  for (const int code : {EIO, ESTALE}) {
    for (int failing = 0, calls = 1; calls > failing && !HasFailure(); ++failing) {
      calls = 0;
      const Interposed mount([&](const Call&) { return calls++ == failing ? code : proceed; });
      EXPECT_TRUE(resumes_at(2)) << "call " << failing;
      EXPECT_EQ(warnings, "");
    }
  }
}

TEST_F(Mounts, AFailedCloseFailsTheSave) {
  run({1});
  for (const char* name : {"model.safetensors", "config.json", "manifest.json"}) {
    const Interposed mount([&](const Call& call) {
      return call.name == "close" && call.path.filename() == name ? EDQUOT : proceed;
    });
    EXPECT_TRUE(throws(Kind::storage, name, [&] {
      Checkpointer(root).save(2, sample(2), {.files = {{"config.json", "{}"}}}).wait();
    }));
  }
  EXPECT_EQ(steps(), Steps{1});
}

TEST_F(Mounts, ARenameThatWorkedButReportedAFailureCounts) {
  const Interposed mount([](const Call& call) {
    if (call.name != "rename") return proceed;
    return renameat(AT_FDCWD, call.path.c_str(), AT_FDCWD, call.target.c_str()) == 0 ? ENOENT : EIO;
  });
  run({1, 2}, {.keep = Keep{}});
  EXPECT_EQ(steps(), Steps{2});
}

TEST_F(Mounts, ARankWaitsUntilItSeesWhatAnotherHasCommitted) {
  // The second rank has a path of its own to the directory, which stands for its machine's cache.
  std::atomic<int> stale = 0;
  const fs::path view = base / "view";
  fs::create_directories(root);
  fs::create_directory_symlink(root, view);
  const Interposed mount([&](const Call& call) {
    const bool is_hidden = call.name == "open" && call.path == view / "step-1" && stale > 0;
    stale -= is_hidden ? 1 : 0;
    return is_hidden ? ENOENT : proceed;
  });
  on_ranks(2, [&](const Group& group) {
    Checkpointer job(group.rank() == 0 ? root : view);
    job.join(peers_in(group));
    if (group.rank() == 1) stale = 3;
    job.save(1, sample(1)).wait();
    if (group.rank() == 1) {
      EXPECT_EQ(stale.exchange(3), 0);
    }
    State state = sample(unsaved);
    EXPECT_EQ(job.restore(state), 1);
    EXPECT_TRUE(same_state(state, sample(1)));
  });
  EXPECT_EQ(stale, 0);
}

TEST_F(Mounts, OneThatCannotKeepThePromisesIsRefusedByNameButCanBeRead) {
  run({1});
  const std::string point = (base / "runs").native();
  const std::pair<std::string, const char*> mounts[] = {
      {text("mountpoint-s3 ", point, " fuse rw 0 0"), "the mountpoint-s3 mount "},
      {text("bucket: ", point, " fuse.rclone rw 0 0"), "the fuse.rclone mount "}};
  for (const auto& [line, name] : mounts) {
    write_file(base / "mounts", text("/dev/root / ext4 rw 0 0\n", line, "\n"));
    const FakeMounts table(base / "mounts");
    EXPECT_TRUE(throws(Kind::storage, name + point, [&] { run({2}); }));
    EXPECT_TRUE(resumes_at(1));
    EXPECT_NO_THROW(Checkpointer(base / "runs2", {.overwrite = true}).save(1, {}).wait());
  }

  write_file(base / "mounts", text("bucket ", point, " fuse.gcsfuse rw 0 0\n"));
  const FakeMounts table(base / "mounts");
  const Interposed flat_bucket([&](const Call& call) {
    return call.name == "rename" && call.target == root / "step-2" ? EOPNOTSUPP : proceed;
  });
  EXPECT_TRUE(throws(Kind::storage, text("the fuse.gcsfuse mount ", point, " cannot rename"),
                     [&] { run({2}); }));
  EXPECT_EQ(steps(), Steps{1});
}

}  // namespace
}  // namespace headrace::test
