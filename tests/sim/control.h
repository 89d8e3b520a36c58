/* Steers a simulated driver. The entries are plain C, so that ctypes can call them too.
 *
 * The driver reads these from the environment when it starts:
 *   HEADRACE_SIM_SEED       seeds the streams' delays and the order within replays (1)
 *   HEADRACE_SIM_DEVICES    how many devices there are (2)
 *   HEADRACE_SIM_MAPS_HOST  0 if kernels cannot reach registered memory by its host address (1)
 *   HEADRACE_SIM_POOLS      0 if the devices cannot allocate in stream order (1)
 *   HEADRACE_SIM_FAIL       "call nth code", as for hr_sim_fail
 */
#ifndef HEADRACE_SIM_CONTROL_H
#define HEADRACE_SIM_CONTROL_H

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <stddef.h>
#include <stdint.h>

#include "headrace/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A broken rule is printed and aborts the process. After this call it is only counted. */
void hr_sim_tolerate_violations(void);
uint64_t hr_sim_violations(void);

/* How often a call, such as "cuLaunchKernel", has been made. */
uint64_t hr_sim_calls(const char* call);
/* Makes the nth such call from now, counting from 1, do nothing and give the vendor's `code`. */
void hr_sim_fail(const char* call, uint64_t nth, int code);
/* Withdraws that, and says whether it had happened. */
int hr_sim_disarm(void);

/* As after an illegal address: queued work is dropped, and every later call on the device fails. */
void hr_sim_fault(int32_t device);

/* Queues a gate, as if a long kernel were running. All gates open together. */
void hr_sim_close_gate(int32_t device, hr_stream stream);
/* Until then, also puts a gate before every copy to the host that a copy engine is given. */
void hr_sim_gate_downloads(void);
/* The same, but lets the first copies through, as far as they come to `bytes`. */
void hr_sim_gate_downloads_after(uint64_t bytes);
/* Until then, a copy that has got its engine keeps it and does not end, as if it were long. */
void hr_sim_stall_engines(void);
void hr_sim_open_gates(void);

/* Bytes that the copy engines have been given and have not yet moved. */
uint64_t hr_sim_engine_backlog(void);
/* How many streams have a copy engine, or have a copy ready and wait for one. */
size_t hr_sim_engine_users(void);
/* The most bytes that an engine has moved while a ready copy waited for it, since the last stall.
 */
uint64_t hr_sim_longest_engine_wait(void);
/* Device memory that is allocated now, or that a pool has not yet given back. */
uint64_t hr_sim_device_bytes(void);
/* Makes an allocation run out of memory if it would take that figure above `bytes`. */
void hr_sim_limit_device_bytes(uint64_t bytes);

/* Makes the nth wait of a stream for an event from now, counting from 1, succeed and order nothing.
 * 0 withdraws that. */
void hr_sim_drop_wait(uint64_t nth);

/* Queues a function as a framework's kernel, which a capture records; 0 if the stream refuses it.
 * In a replay, it must not wait for another kernel. */
int hr_sim_launch(int32_t device, hr_stream stream, void (*kernel)(void*), void* argument);
/* Where such a kernel finds the bytes of device or pinned memory. */
void* hr_sim_bytes_at(const void* address);

/* A capture in global mode, as a framework would make one. The same thread ends it, in one of two
 * ways: the first says whether it is still valid and empty, and drops it; the second gives its
 * graph, or null if it is not valid. */
void hr_sim_begin_capture(int32_t device, hr_stream stream);
int hr_sim_end_capture(void);
hr_graph hr_sim_end_capture_as_graph(void);
/* 0 if it is refused. Each replay of any graph runs in another of the orders that it allows. */
int hr_sim_replay(int32_t device, hr_graph graph, hr_stream stream);
void hr_sim_destroy_graph(hr_graph graph);
/* How many kernels the graph has that was launched last. Writes the priorities, from -5 to 0, that
 * they ran at, in the order of their capture and as far as there is room. */
size_t hr_sim_replayed_priorities(int32_t* priorities, size_t room);

/* These reach the simulated collective library, whose calls can be counted and failed as the
 * driver's. */

/* From now on a device runs the library's kernels one at a time, in the order of their launch, as
 * it may when their streams share a hardware queue. */
void hr_sim_share_hardware_queue(void);
/* Every communicator on the device reports the vendor's `code` from now on. */
void hr_sim_break_network(int32_t device, int code);
/* Those that have been neither destroyed nor aborted. */
uint64_t hr_sim_communicators(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
