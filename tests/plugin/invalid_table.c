#include <headrace/backend.h>

const hr_backend* headrace_backend(void) {
  static const hr_backend table = {.size = SIZE, .abi = ABI, .name = "invalid"};
  return &table;
}
