/* The parts of a stand-in for CANN's runtime that need a body. Device memory is host memory,
   and whatever makes the host wait or copy is written to a log. See wheel.py. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char events[1 << 22];
static size_t used;
static int muted;

void null_mute(int on) { muted = on; }

void null_log(const char *event) {
  if (muted) return;
  if (used + strlen(event) + 2 < sizeof events) used += sprintf(events + used, "%s\n", event);
}

/* The events since the last call. */
const char *null_drain(void) {
  events[used] = 0;
  used = 0;
  return events;
}

static int handle(void **out) { *out = calloc(1, 64); return 0; }
static int allocate(void **out, size_t size) { *out = calloc(1, size + 1); return !*out; }
static int sync(void) { null_log("sync"); return 0; }

static int copy(void *to, const void *from, size_t size, int kind) {
  if (kind == 1) null_log("copy to device");
  if (kind == 2) null_log("copy to host");
  memmove(to, from, size);
  return 0;
}

const char *aclGetRecentErrMsg(void) { return ""; }
const char *aclrtGetSocName(void) { return "Ascend910B3"; }
int aclrtGetDeviceCount(uint32_t *count) { *count = 1; return 0; }
int aclrtGetDevice(int32_t *device) { *device = 0; return 0; }
int aclrtGetMemInfo(int kind, size_t *spare, size_t *total) { *spare = *total = 1ul << 36; return 0; }

int aclrtMalloc(void **out, size_t size) { return allocate(out, size); }
int aclrtMallocAlign32(void **out, size_t size) { return allocate(out, size); }
int aclrtMallocHost(void **out, size_t size) { return allocate(out, size); }
int aclrtFree(void *memory) { free(memory); return 0; }
int aclrtFreeHost(void *memory) { free(memory); return 0; }
int aclrtMemcpy(void *to, size_t room, const void *from, size_t size, int kind) {
  return copy(to, from, size, kind);
}
int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size, int kind) {
  return copy(to, from, size, kind);
}

int aclrtGetCurrentContext(void **out) { static char context; *out = &context; return 0; }
int aclrtCreateStream(void **out) { return handle(out); }
int aclrtCreateStreamWithConfig(void **out) { return handle(out); }
int aclrtCreateEventWithFlag(void **out) { return handle(out); }
int aclrtCreateEventExWithFlag(void **out) { return handle(out); }

/* A capture logs its launches as usual, between two marks. A replay logs one event. */
static void *capturing;
static char graph;

int aclmdlRICaptureBegin(void *stream) { capturing = stream; null_log("capture begin"); return 0; }
int aclmdlRICaptureGetInfo(void *stream, int *status, void **out) {
  *status = capturing && stream == capturing;
  if (out) *out = &graph;
  return 0;
}
int aclmdlRICaptureEnd(void *stream, void **out) {
  capturing = 0;
  *out = &graph;
  null_log("capture end");
  return 0;
}
int aclmdlRIExecuteAsync(void) { null_log("replay"); return 0; }
int aclmdlRICaptureThreadExchangeMode(void) { return 0; }
int aclmdlRIDestroy(void) { return 0; }

int aclrtSynchronizeStream(void) { return sync(); }
int aclrtSynchronizeStreamWithTimeout(void) { return sync(); }
int aclrtSynchronizeDevice(void) { return sync(); }
int aclrtSynchronizeDeviceWithTimeout(void) { return sync(); }
int aclrtSynchronizeEvent(void) { return sync(); }
