// Shards that share their memory with other tensors of the state.
#include "support/checkpoints.h"
#include "support/ranks.h"

namespace headrace::test {
namespace {

class Ties : public WithDirectory {
 protected:
  static constexpr std::int64_t half = 64;

  static Tensor piece_of(int rank) {
    return noisy(DType::u8, {half}, static_cast<std::uint64_t>(rank));
  }

  static NamedTensor shard(const char* name, const Tensor& piece, std::int64_t place) {
    return {name, piece, false, Portion{{2 * half}, {place * half}, true}};
  }

  void on_two_ranks(const std::function<void(Checkpointer&, int rank)>& body) const {
    on_ranks(2, [&](const Group& group) {
      Checkpointer checkpointer(root);
      checkpointer.join(peers_in(group));
      body(checkpointer, group.rank());
      checkpointer.close();
    });
  }
};

TEST_F(Ties, AShardsMemoryMayAlsoBeATensorOrAnotherBox) {
  const auto state_of = [](int rank, const Tensor& a, const Tensor& b, const Tensor& c) {
    return State{{"model", {shard("w", a, rank), {"local", b}, shard("swapped", c, 1 - rank)}}};
  };
  on_two_ranks([&](Checkpointer& checkpointer, int rank) {
    const Tensor piece = piece_of(rank);
    checkpointer.save(1, state_of(rank, piece, piece, piece)).wait();
    State state = state_of(rank, piece_of(7), piece_of(8), piece_of(9));
    EXPECT_EQ(checkpointer.restore(state), 1);
    EXPECT_TRUE(same_state(state, state_of(rank, piece, piece, piece)));
  });
}

TEST_F(Ties, ShardsAreTiedOnAllRanksOrTheSaveFails) {
  on_two_ranks([&](Checkpointer& checkpointer, int rank) {
    const Tensor piece = piece_of(rank);
    const auto save = [&](const Tensor& second) {
      checkpointer.save(1, {{"model", {shard("a", piece, rank), shard("b", second, rank)}}}).wait();
    };
    EXPECT_TRUE(throws(rank == 0 ? Kind::invalid : Kind::ranks,
                       "tied to 'a' on rank 0, but another to nothing on rank 1",
                       [&] { save(rank == 0 ? piece : piece_of(rank)); }));
    EXPECT_EQ(checkpointer.steps(), Steps());
    save(piece);
  });
  const auto tensors = Checkpoint(root / "step-1").entry("model")->tensors;
  EXPECT_EQ(tensors[0].id, tensors[1].id);
}

}  // namespace
}  // namespace headrace::test
