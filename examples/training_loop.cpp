// A training loop with checkpoints, in C++ alone. It stops half way, resumes, and checks that it
// ends where an unbroken run does.
//
//   training_loop DIRECTORY
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <iostream>
#include <vector>

#include "headrace/headrace.h"

namespace hr = headrace;

namespace {

constexpr std::size_t kWeights = 1 << 18;

// Gradient descent with momentum, towards a target that moves with the step.
struct Model {
  std::vector<float> weights = std::vector<float>(kWeights);
  std::vector<float> momentum = std::vector<float>(kWeights);
  std::vector<float> gradient = std::vector<float>(kWeights);

  void backward(std::int64_t step) {
    for (std::size_t i = 0; i < kWeights; ++i) {
      gradient[i] = weights[i] - static_cast<float>((i + static_cast<std::size_t>(step)) % 7);
    }
  }

  void update() {
    for (std::size_t i = 0; i < kWeights; ++i) {
      momentum[i] = 0.9F * momentum[i] + gradient[i];
      weights[i] -= 0.01F * momentum[i];
    }
  }
};

// Only `update` writes these, so a save may go on copying them until the fence before it.
hr::NamedTensor fenced(const char* name, std::vector<float>& values) {
  return {.name = name,
          .tensor = hr::Tensor::over(values.data(), hr::DType::f32, {std::ssize(values)}),
          .fenced = true};
}

std::vector<float> train(const std::filesystem::path& directory, std::int64_t steps) {
  Model model;
  hr::State state{{.name = "model", .tensors = {fenced("weights", model.weights)}},
                  {.name = "optim", .tensors = {fenced("momentum", model.momentum)}}};

  hr::Checkpointer checkpointer(directory, {.keep = hr::Keep{.last = 2}});
  const std::int64_t first = checkpointer.restore(state).value_or(-1) + 1;
  std::cout << directory.filename().string() << ": steps " << first << " to " << steps - 1 << '\n';

  for (std::int64_t step = first; step < steps; ++step) {
    model.backward(step);
    checkpointer.fence();
    model.update();
    const bool stopping = checkpointer.stopping();  // SIGTERM has come
    if (stopping || step == steps - 1 || checkpointer.ready()) checkpointer.save(step, state);
    if (stopping) break;
  }
  checkpointer.close();
  return model.weights;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2 || !std::filesystem::create_directory(argv[1])) {
    std::cerr << "usage: training_loop DIRECTORY, which must not exist yet\n";
    return 2;
  }
  const std::filesystem::path directory = argv[1];

  train(directory / "resumed", 20);
  const bool same = train(directory / "resumed", 40) == train(directory / "unbroken", 40);
  std::cout << (same ? "The weights are equal.\n" : "The weights differ.\n");
  return same ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
