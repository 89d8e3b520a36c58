/* Preloaded into a test's process: fsync waits for as long as the file $STALL exists. With
   $STALL_UNDER, only that of a file whose path starts with it waits. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_chosen(int descriptor) {
  const char* prefix = getenv("STALL_UNDER");
  char link[64];
  char path[4096] = {0};
  if (prefix == NULL) return 1;
  if (snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor) < 0) return 0;
  return readlink(link, path, sizeof path - 1) > 0 && strncmp(path, prefix, strlen(prefix)) == 0;
}

int fsync(int descriptor) {
  const char* gate = getenv("STALL");
  while (gate != NULL && is_chosen(descriptor) && access(gate, F_OK) == 0) usleep(1000);
  return (int)syscall(SYS_fsync, descriptor);
}
